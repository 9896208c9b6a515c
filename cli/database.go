package cli

import (
	"context"
	"regexp"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/postgres"
)

// server matches what is meant for a database server, however it is misspelled: a URL,
// also without its scheme, or libpq's pairs. As a path it would be printed, password and
// all, or be created.
var server = regexp.MustCompile(`(?i)://|^\s*postgres(ql)?:|^\s*(postgres(ql)?//)?[^/\\:]{2,}:[^/\\]*@|(^|[\s;])(host|dbname|password)\s*=`)

// openStore opens what --db or --to names. A lease of zero is the default, and a file has none.
func openStore(ctx context.Context, db string, opts onceward.Options, lease time.Duration) (*onceward.Store, error) {
	if server.MatchString(db) {
		return postgres.Connect(ctx, db, postgres.Options{Store: opts, Lease: lease})
	}
	return onceward.Open(db, opts)
}

var passwords = regexp.MustCompile(`(?i)((?::/|//)[^\s:/]*:).*(@)|(password\s*=).*`)

var keySecrets = regexp.MustCompile(`(?i)(onceward-key-[0-9a-f]{16}-)\w+`)

// concealed hides the password of a database that an error quotes because it was
// given in the wrong place, as an argument or to another flag.
// It does the same for a key that was given in place of its file.
func concealed(text string) string {
	return keySecrets.ReplaceAllString(passwords.ReplaceAllString(text, "${1}${3}***${2}"), "${1}***")
}
