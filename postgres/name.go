package postgres

import (
	"cmp"
	"fmt"
	"hash/fnv"
	"strings"
	"sync"
	"unicode"
	"unicode/utf8"

	"github.com/jackc/pgx/v5"

	"github.com/onceward/onceward"
)

const (
	// defaultSchema is also what this package's SQL calls the store's schema.
	defaultSchema = "onceward"
	// maxNameBytes is the length to which PostgreSQL cuts a name.
	maxNameBytes = 63
)

// schemaName is the checked name of a store's schema.
type schemaName struct {
	name string
	// replacer is nil for the default schema.
	replacer *strings.Replacer
	// qualified has the results of qualify, by their argument. Statements are constants, so it stays small.
	qualified sync.Map
}

// newSchemaName checks a name. An empty one stands for the default.
func newSchemaName(name string) (*schemaName, error) {
	name = cmp.Or(name, defaultSchema)
	refuse := func(why string) (*schemaName, error) {
		return nil, fmt.Errorf("%w: the schema's name %.80q %s", onceward.ErrInvalid, name, why)
	}
	switch {
	case len(name) > maxNameBytes:
		return refuse(fmt.Sprintf("has %d bytes, and PostgreSQL would cut it to %d; shorten it", len(name), maxNameBytes))
	case !utf8.ValidString(name) || strings.ContainsFunc(name, func(r rune) bool { return !unicode.IsPrint(r) }):
		return refuse("has a character that cannot be printed; take it out")
	case strings.TrimSpace(name) != name:
		return refuse("begins or ends with a space; take it out")
	case strings.HasPrefix(name, `"`) && strings.HasSuffix(name, `"`):
		return refuse("is in quotes; give it without them")
	case strings.HasPrefix(name, "pg_") || name == "information_schema":
		return refuse("is reserved by PostgreSQL; choose another")
	}
	s := &schemaName{name: name}
	if name != defaultSchema {
		identifier := pgx.Identifier{name}.Sanitize()
		// An escape string means the same whatever standard_conforming_strings is. A dollar
		// sign could end the quotes of a DO block around it.
		inLiteral := strings.NewReplacer(`\`, `\\`, `'`, `''`, `$`, `\044`).Replace(identifier)
		s.replacer = strings.NewReplacer(
			`'onceward.`, `E'`+inLiteral+`.`,
			`onceward.`, identifier+`.`,
			`EXISTS onceward;`, `EXISTS `+identifier+`;`,
		)
	}
	return s, nil
}

// qualify puts the schema's name into constant SQL, which calls it "onceward": before a dot, or in
// CREATE SCHEMA. In a string literal the name must come first, and in a DO block it must be in a literal.
func (s *schemaName) qualify(sql string) string {
	if s.replacer == nil {
		return sql
	}
	known, ok := s.qualified.Load(sql)
	if !ok {
		known, _ = s.qualified.LoadOrStore(sql, s.replacer.Replace(sql))
	}
	return known.(string)
}

// lockKey returns the key of one of the schema's advisory locks. All schemas of a database share
// one space of keys.
func (s *schemaName) lockKey(purpose string) int64 {
	hash := fnv.New64a()
	hash.Write([]byte(s.name + "\x00" + purpose))
	return int64(hash.Sum64())
}
