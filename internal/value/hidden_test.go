package value

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type (
	Session struct {
		ID    int
		Token string `json:"-"`
	}
	sessionWithoutToken struct {
		ID    int
		Token string `json:"-" onceward:"-"`
	}
	hiddenBesideTime struct {
		time.Time
		Token string `json:"-"`
	}
)

func isIncomplete[T any](t *testing.T, v T) {
	t.Helper()
	text, err := Encode(v)
	require.NoError(t, err)
	assert.NotContains(t, string(text), "secret")
	_, err = Decode[T](text)
	assert.ErrorIs(t, err, ErrIncomplete)
	assert.ErrorContains(t, err, "Token")
}

func TestAHiddenFieldIsNeitherStoredNorReplayedAsEmpty(t *testing.T) {
	set := Session{7, "secret"}
	isIncomplete(t, set)
	isIncomplete(t, map[string][]*Session{"a": {nil, &set}})
	isIncomplete(t, struct{ *Session }{&set})
	isIncomplete(t, hiddenBesideTime{Token: "secret"})
	survives(t, Session{ID: 7}, `{"ID":7}`)
	survives(t, struct{ *Session }{}, `{}`)
}

func TestAnIncompleteValueIsReadOnceItsTypeLeavesTheFieldOut(t *testing.T) {
	text, err := Encode([]Session{{7, "secret"}})
	require.NoError(t, err)
	assert.Equal(t, `{"onceward:omitted":["Token"],"value":[{"ID":7}]}`, string(text))
	got, err := Decode[[]sessionWithoutToken](text)
	require.NoError(t, err)
	assert.Equal(t, []sessionWithoutToken{{ID: 7}}, got)

	type stored struct {
		ID    int
		Token string
	}
	assert.ErrorIs(t, errorOf(Decode[[]stored](text)), ErrIncomplete, "the token is still unknown")

	replayed, plain := replay(t, sessionWithoutToken{7, "secret"})
	assert.Equal(t, `{"ID":7}`, plain)
	assert.Empty(t, replayed.Token)
	assert.ErrorContains(t, Check[struct {
		N int `onceward:"-"`
	}](), "only a field that JSON leaves out")
}

func TestAValueThatLooksLikeAnEnvelopeComesBackEqual(t *testing.T) {
	v := map[string][]string{"onceward:omitted": {"Token"}, "value": nil}
	got, _ := replay(t, v)
	assert.Equal(t, v, got)
}

func TestADescriptionHasTheHiddenFieldsThatAreSet(t *testing.T) {
	type unexported struct {
		at time.Time `json:"-"` //nolint:govet // the tag is what admits an unexported field
	}
	type plumbing struct {
		sync.Mutex `json:"-"`
		Done       func()          `json:"-"`
		Ctx        context.Context `json:"-"`
		Unset      *money          `json:"-"`
	}
	for _, c := range []struct {
		v            any
		text, former string
	}{
		{Session{7, "a"}, `{"ID":7,"\\.Token":"a"}`, `{"ID":7}`},
		{[]struct{ Session }{{Session{7, "a"}}}, `[{"ID":7,"\\.Session.Token":"a"}]`, `[{"ID":7}]`},
		{unexported{time.Unix(1, 0).UTC()}, `{"\\.at":"1970-01-01T00:00:01Z"}`, `{}`},
		{hiddenBesideTime{Token: "a"}, `["0001-01-01T00:00:00Z",{"\\.Token":"a"}]`, `"0001-01-01T00:00:00Z"`},
		{Session{ID: 7}, `{"ID":7}`, ``},
		{sessionWithoutToken{7, "a"}, `{"ID":7}`, ``},
		{&plumbing{Done: func() {}, Ctx: t.Context()}, `{}`, ``},
	} {
		text, former, err := Describe(c.v)
		require.NoError(t, err)
		assert.Equal(t, c.text, string(text))
		assert.Equal(t, c.former, string(former))
	}
}

func TestAHiddenFieldThatCannotBeDescribedIsNamed(t *testing.T) {
	type node struct {
		Kids   []*node
		Parent *node  `json:"-"`
		Price  *money `json:"-"`
	}
	root := new(node)
	root.Kids = []*node{{Parent: root}}
	for want, v := range map[string]any{".Kids[0].Parent: ": root, ".Price: ": node{Price: &money{1}}} {
		assert.ErrorContains(t, describeError(v), want)
		assert.ErrorContains(t, describeError(v), `onceward:"-"`)
	}
}
