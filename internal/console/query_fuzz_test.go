package console

import (
	"net/url"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/internal/human"
	"github.com/onceward/onceward/internal/operator"
)

func FuzzQuery(f *testing.F) {
	for _, seed := range []string{
		"q=%22a%5Cx00%22&state=Overdue&page=2", "since=7d&until=2026-03-31&scope=+acme+&kind=charge&error=timeout", "page=-1&state=gone", "YWNtZQ.aw.7",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		query, _ := url.ParseQuery(text) // like a server, go on with the pairs that parse
		if q, err := viewOf(query).parse(); err == nil && !q.Filter.Until.IsZero() {
			require.True(t, q.Filter.Since.Before(q.Filter.Until))
		}
		if page, err := pageNumber(query); err == nil {
			require.True(t, page >= 1 && page <= maxPage)
		}

		require.Equal(t, text, typedName(human.Word(text)), "a name can be pasted as it is shown")
		ref, err := parseToken(text)
		if err != nil {
			ref = operator.Ref{Scope: text, Key: text + ".", Revision: uint64(len(text))}
		}
		again, err := parseToken(token(ref))
		require.NoError(t, err)
		require.Equal(t, ref, again)
	})
}
