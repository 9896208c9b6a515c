package cli

// A script saved with CRLF, an environment file that keeps its quotes and a careless
// paste all give a name that looks right and names something else. Such a name is never
// tidied, because the store, scope or key with that exact name may exist.

import (
	"cmp"
	"strings"

	"github.com/onceward/onceward/internal/human"
)

// strayInPath is human.Stray for the name of a file, which is held to more than a key is.
func strayInPath(path string) string {
	switch {
	case human.Stray(path) != "":
		return human.Stray(path)
	case strings.HasPrefix(path, `"`) || strings.HasSuffix(path, `"`) || strings.HasSuffix(path, "'"):
		return "has quotes that no shell has removed"
	case human.Unexpanded(path):
		return "is a variable that no shell has expanded"
	case strings.HasPrefix(path, "~/"):
		return "begins with a ~ that no shell has expanded"
	case strings.HasPrefix(path, "--"):
		return "looks like the next flag, as if the value had been left out"
	}
	return ""
}

// checkPath refuses a path that is not the one meant. source is its flag, argument or variable.
func checkPath(source, path string) error {
	if strings.TrimSpace(path) == "" {
		return usagef("%s is empty; name the file", source)
	}
	if why := strayInPath(path); why != "" {
		return usagef("%s %q %s; correct it, and if a file really has that name, rename the file", source, path, why)
	}
	return nil
}

// checkStore is checkPath for what may also be a database's URL.
func checkStore(source, db string) error {
	if !server.MatchString(db) {
		return checkPath(source, db)
	}
	// White space around a URL means nothing, and is dropped when it is parsed.
	if why := human.Stray(strings.TrimSpace(db)); why != "" {
		return usagef("the URL in %s %s; correct it", source, why)
	}
	return nil
}

// strayName describes a stray name together with its flag or argument, or is empty.
func strayName(source, name string) string {
	why := human.Stray(name)
	if why == "" {
		return ""
	}
	return source + " " + human.Word(name) + " " + why
}

// strayNames describes the first name in the selection that seems mistyped, or is empty.
// With --escaped, only what was not written as an escape is suspect.
func (s *selection) strayNames() string {
	suspect := func(source, name string) string {
		if s.escaped && human.Printable(name) {
			return ""
		}
		return strayName(source, name)
	}
	return cmp.Or(suspect("--scope", s.Scope), suspect("the key", s.Key), suspect("--kind", s.Kind), suspect("--error", s.Error))
}

// suspectNameError is the error of a command that found no record and was given a stray name.
// It is nil if every name is clean.
func (s *selection) suspectNameError() error {
	if s.suspect == "" {
		return nil
	}
	return usagef("%s; correct it or, if it is meant, give it with --escaped", s.suspect)
}

// hint is what to add to "no such record" if a stray name may be the cause.
func (s *selection) hint() string {
	if s.suspect == "" {
		return ""
	}
	return "; " + s.suspect
}
