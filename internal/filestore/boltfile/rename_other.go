//go:build !linux && !darwin && !windows

package boltfile

import "errors"

func renameNew(_, _ string) error { return errors.ErrUnsupported }
