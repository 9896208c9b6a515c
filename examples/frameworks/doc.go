// Package frameworks shows the middleware under chi, gin and echo. Each
// subpackage is one file to copy, and the tests here hold all three to the same
// behaviour. It is a module of its own, so that Onceward depends on none of them.
package frameworks
