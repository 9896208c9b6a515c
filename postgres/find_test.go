//go:build unix

package postgres_test

import (
	"bufio"
	"context"
	"io"
	"net/http"
	"net/http/cookiejar"
	"net/url"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/cli"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/operator"
	"github.com/onceward/onceward/internal/testing/pgtest"
)

func TestAKeyIsFoundInEveryScopeOfMany(t *testing.T) {
	t.Parallel()
	db := pgtest.Database(t)
	finder := open(t, db).Driver().(driver.Finder)
	_, err := newPool(t, db).Exec(t.Context(), `
		INSERT INTO onceward.records (revision, since, due, checksum, state, scope, key, data, expires)
		SELECT 1, 0, 9e18, 0, 2, to_char(n, 'FM0000')::bytea, key::bytea, '', false
		FROM generate_series(1, 4096) n, unnest(ARRAY['a', 'sought']) key WHERE key = 'a' OR n IN (1, 2048, 2049, 4000)`)
	require.NoError(t, err)
	var found []string
	for after := ""; ; {
		scopes, next, err := finder.ScopesWith(t.Context(), "sought", after)
		require.NoError(t, err)
		found, after = append(found, scopes...), next
		if next == "" {
			break
		}
	}
	assert.Equal(t, []string{"0001", "2048", "2049", "4000"}, found)
}

func TestTheConsoleWorksOnADatabase(t *testing.T) {
	t.Parallel()
	db := pgtest.Database(t)
	store := open(t, db)
	put(t, store, request("paid"), onceward.StateCompleted, "a")
	put(t, store, request("unclear"), onceward.StateUnknown, "a")
	rest, err := operator.Scan.Call(t.Context(), store, operator.Slice{After: driver.ID{Scope: "acme", Key: "paid"}, Limit: 9})
	require.NoError(t, err)
	assert.EqualValues(t, 1, rest.Read, "a scan begins at its bookmark")

	ctx, stop := context.WithCancel(t.Context())
	printed, out := io.Pipe()
	root := cli.New(cli.Options{})
	root.SetArgs([]string{"ui", "--db", db, "--by", "maria"})
	root.SetContext(ctx)
	root.SetOut(out)
	status := make(chan int)
	go func() {
		code := cli.Execute(root)
		_ = out.Close()
		status <- code
	}()
	defer func() {
		stop()
		assert.Zero(t, <-status)
	}()
	line, err := bufio.NewReader(printed).ReadString('\n')
	require.NoError(t, err)
	start := strings.TrimSpace(line[strings.Index(line, "http://"):])
	folder, _, _ := strings.Cut(start, "?")
	jar, err := cookiejar.New(nil)
	require.NoError(t, err)
	client := &http.Client{Jar: jar}
	visit := func(method, address string, form url.Values) string {
		req, err := http.NewRequest(method, address, strings.NewReader(form.Encode()))
		require.NoError(t, err)
		req.Header.Set("Content-Type", "application/x-www-form-urlencoded")
		resp, err := client.Do(req)
		require.NoError(t, err)
		defer resp.Body.Close()
		page, err := io.ReadAll(resp.Body)
		require.NoError(t, err)
		require.Equal(t, http.StatusOK, resp.StatusCode, string(page))
		assert.NotContains(t, string(page), "://")
		return string(page)
	}

	assert.Contains(t, visit(http.MethodGet, start, nil), "1 record needs you")
	assert.Contains(t, visit(http.MethodGet, folder+"records?q=paid", nil), "with this key")
	assert.Contains(t, visit(http.MethodGet, folder+"outbox", nil), "No messages match")
	record := folder + "record?scope=acme&key=unclear"
	revision := regexp.MustCompile(`name="revision" value="(\d+)"`).FindStringSubmatch(visit(http.MethodGet, record, nil))[1]
	verdict := url.Values{"do": {"confirm"}, "as": {"retryable"}, "reason": {"never sent"}, "revision": {revision}}
	assert.Contains(t, visit(http.MethodPost, record, verdict), "The verdict is recorded")
	assert.Regexp(t, `(?s)never sent.*maria.*postgres:`, visit(http.MethodGet, folder+"audit", nil))
}
