// Package platforms checks that the code is valid for the systems on which its tests do not run.
package platforms
