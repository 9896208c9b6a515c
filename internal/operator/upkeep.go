package operator

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"syscall"

	"github.com/onceward/onceward"
)

// Check yields all that is wrong with the store.
var Check = define("check", func(ctx context.Context, s *onceward.Store, _ None, out Sink[onceward.Damage]) error {
	for damage, err := range s.Check(ctx, out.Progress) {
		if err == nil {
			err = out.Item(damage)
		}
		if err != nil {
			return err
		}
	}
	return nil
})

// Repair rebuilds the file, and yields what it had to leave out.
var Repair = define("repair", func(ctx context.Context, s *onceward.Store, _ None, out Sink[onceward.Damage]) error {
	removed, err := s.Repair(ctx, out.Progress)
	for _, damage := range removed {
		if err := out.Item(damage); err != nil {
			return err
		}
	}
	return err
})

// Backup writes a copy to an absolute path. A service has a working folder of its own.
var Backup = define("backup", func(ctx context.Context, s *onceward.Store, path string, out Sink[None]) error {
	if !filepath.IsAbs(path) {
		return fmt.Errorf("%w: the backup's path %q is not absolute", onceward.ErrInvalid, path)
	}
	err := s.Backup(ctx, path, out.Progress)
	if errors.Is(err, fs.ErrPermission) || errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.EROFS) {
		return fmt.Errorf("%w; a live service writes the backup itself, so name a folder that it can see and write", err)
	}
	return err
})

// Sizes is a file's size in bytes, on either side of a change.
type Sizes struct{ Before, After int64 }

// Compact gives the file's free pages back.
var Compact = define("compact", func(ctx context.Context, s *onceward.Store, _ None, out Sink[Sizes]) error {
	before, err := s.Stats(ctx)
	if err != nil {
		return err
	}
	if err := s.Compact(ctx, out.Progress); err != nil {
		return err
	}
	after, err := s.Stats(context.WithoutCancel(ctx))
	if err != nil {
		return err
	}
	return out.Item(Sizes{before.FileBytes, after.FileBytes})
})

// Gap returns the work that the store may have forgotten, or nil if there is none.
var Gap = define("gap", single(func(_ context.Context, s *onceward.Store, _ None) (*onceward.Gap, error) {
	if gap, ok := s.Gap(); ok {
		return &gap, nil
	}
	return nil, nil
}))

// AcceptGap lets the store start work again, and counts the records that became unknown.
var AcceptGap = define("accept-gap", single(func(ctx context.Context, s *onceward.Store, _ None) (int, error) {
	return s.AcceptGap(ctx)
}))
