// Package mount tells whether a file was mounted without its folder, as into a container.
package mount
