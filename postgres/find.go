package postgres

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/onceward/onceward/driver"
)

// scopesPerFind is how many scopes one statement looks in.
const scopesPerFind = 2048

// findKey steps through the primary key from one scope to the next. It returns those that have
// the key $2, and the last if there may be more.
const findKey = `
	WITH RECURSIVE scopes (scope, n) AS (
		SELECT (SELECT scope FROM onceward.records WHERE scope > $1 ORDER BY scope LIMIT 1), 1
		UNION ALL
		SELECT (SELECT r.scope FROM onceward.records r WHERE r.scope > s.scope ORDER BY r.scope LIMIT 1), n + 1
		FROM scopes s WHERE s.scope IS NOT NULL AND n < $3
	)
	SELECT scope, has, n = $3 FROM (
		SELECT scope, n, coalesce((SELECT true FROM onceward.records r WHERE r.scope = s.scope AND r.key = $2), false) AS has
		FROM scopes s WHERE scope IS NOT NULL
	) looked WHERE has OR n = $3 ORDER BY n`

func (b *backend) ScopesWith(ctx context.Context, key, after string) (scopes []string, next string, err error) {
	err = b.fetch(ctx, statement{
		sql:  findKey,
		args: []any{[]byte(after), []byte(key), scopesPerFind},
		rows: func(rows pgx.Rows) error {
			scopes, next = nil, ""
			for rows.Next() {
				var scope []byte
				var has, last bool
				if err := rows.Scan(&scope, &has, &last); err != nil {
					return err
				}
				if has {
					scopes = append(scopes, string(scope))
				}
				if last {
					next = string(scope)
				}
			}
			return nil
		},
	})
	return scopes, next, err
}

func (b *backend) AfterID(id driver.ID) []byte { return cursor(&driver.Row{ID: id}) }
