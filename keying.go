package onceward

import (
	"context"
	"errors"
	"fmt"

	"github.com/onceward/onceward/internal/storage"
)

// ErrKeyingChanged means that live records were stored under another [Keying]. Their
// retries would not find them, and would run again.
var ErrKeyingChanged = errors.New("onceward: live records are found in another way")

// Keying says how a program gets from a request to its scope and key, where that is a
// setting which somebody could change.
type Keying struct {
	// Kind is the kind of work that it describes. Empty stands for every kind.
	Kind string
	// Description is any text that changes when the way does. It is shown in errors.
	Description string
	// Replace accepts that retries of the live records run again.
	Replace bool
}

// DeclareKeying stores k. It fails with [ErrKeyingChanged] if the store has another
// description, and records of the kind, or of no kind, that have not expired. Call it at
// start, before any request is served.
func (s *Store) DeclareKeying(ctx context.Context, k Keying) error {
	if k.Description == "" {
		return invalid("the keying has no description; say how requests get their scope and key")
	}
	if err := errors.Join(checkSize("Kind", k.Kind, maxNameBytes), checkSize("Description", k.Description, maxTextBytes)); err != nil {
		return err
	}
	declared, err := s.DeclaredKeying(ctx, k.Kind)
	if err != nil || declared == k.Description {
		return err
	}
	if declared == "" {
		// A program that has just been given a kind goes on from its records with none.
		if declared, err = s.DeclaredKeying(ctx, ""); err != nil {
			return err
		}
	}
	if declared != "" && declared != k.Description && !k.Replace {
		switch live, err := s.hasLiveRecord(ctx, k.Kind); {
		case err != nil:
			return err
		case live:
			return fmt.Errorf("%w: they were stored by %q, and their retries would run again under %q", ErrKeyingChanged, declared, k.Description)
		}
	}
	return s.settings().SetSetting(ctx, keyingSetting(k.Kind), k.Description)
}

// DeclaredKeying returns the description that is stored for a kind, or "" if there is none.
func (s *Store) DeclaredKeying(ctx context.Context, kind string) (string, error) {
	if err := s.file.outsideTx(ctx); err != nil {
		return "", err
	}
	return s.settings().Setting(ctx, keyingSetting(kind))
}

func keyingSetting(kind string) string { return "keying:" + kind }

func (s *Store) settings() storage.Settings {
	if s.file != nil {
		return s.file
	}
	return s.replica.Shared.(storage.Settings)
}

// hasLiveRecord takes a damaged record for a live one.
func (s *Store) hasLiveRecord(ctx context.Context, kind string) (bool, error) {
	for rec, err := range s.List(ctx, Filter{}) {
		switch {
		case errors.Is(err, ErrDamaged):
			return true, nil
		case err != nil:
			return false, err
		case kind == "" || rec.Kind == "" || rec.Kind == kind:
			return true, nil
		}
	}
	return false, nil
}
