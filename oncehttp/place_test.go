package oncehttp_test

import (
	"context"
	"net/http"
	"regexp"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
	"github.com/onceward/onceward/oncekey"
)

func under(keys ...oncekey.Key) onceward.Options {
	return onceward.Options{Keys: oncekey.Static(keys...)}
}

// digested are the ways in which a digest gets into a scope or a key. Each gives a request for a digit n.
var digested = map[string]struct {
	options oncehttp.Options
	request func(n string) request
}{
	"a derived key":  {oncehttp.Options{Profile: oncehttp.Midaz()}, func(n string) request { return post(ledger+"/json", `{"amount":`+n+`}`) }},
	"a secret scope": {oncehttp.Options{SecretScope: true}, func(n string) request { return paymentBy("sha256:0a1b", "order-"+n) }},
	"a binding": {oncehttp.Options{SecretScope: true, BindRandomKeys: true}, func(n string) request {
		return paymentBy("sha256:0a1b", randomKey[:len(randomKey)-1]+n)
	}},
}

func (s *site) copyFrom(source *site) {
	_, err := onceward.Copy(s.t.Context(), source.store, s.store, func(c onceward.Copied) error {
		assert.Empty(s.t, c.Why)
		return nil
	})
	assert.NoError(s.t, err)
}

// digests returns those in the scopes and keys of the site's records.
func (s *site) digests() (all []string) {
	digest := regexp.MustCompile(`[0-9a-f]{64}|sha256:\w+`)
	for _, rec := range s.records() {
		all = append(all, digest.FindAllString(rec.Scope+" "+rec.Key, -1)...)
	}
	return all
}

func TestDigestsInScopesAndKeysDependOnTheStoresSecret(t *testing.T) {
	t.Parallel()
	for name, way := range digested {
		var seen []string
		key := oncekey.Generate()
		for _, opts := range []onceward.Options{{}, under(key), under(key)} {
			s := serve(t, setup{Options: way.options, store: opts})
			require.Equal(t, 201, s.send(way.request("1")).status, name)
			require.NotEmpty(t, s.digests(), name)
			for _, digest := range s.digests() {
				assert.NotContains(t, seen, digest, name)
			}
			seen = append(seen, s.digests()...)
		}
	}
}

func TestNothingRunsAgainWhenKeysAreTurnedOnOrRotatedOrTheStoreIsCopied(t *testing.T) {
	t.Parallel()
	for name, way := range digested {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			answers := map[string]string{}
			// visit repeats every request so far, and makes a new one.
			visit := func(s *site, n string) *site {
				for earlier, body := range answers {
					assert.Equal(t, body, s.send(way.request(earlier)).body, "request %s, before %s", earlier, n)
				}
				s.ran(0)
				answers[n] = s.send(way.request(n)).body
				assert.Equal(t, answers[n], s.send(way.request(n)).body)
				s.ran(1)
				return s
			}
			reopened := func(s *site, keys ...oncekey.Key) *site {
				require.NoError(t, s.store.Close())
				s = serve(t, setup{Options: way.options, path: s.path, store: under(keys...)})
				_, err := s.store.Rekey(t.Context(), nil)
				require.NoError(t, err)
				return s
			}
			first, second := oncekey.Generate(), oncekey.Generate()
			s := visit(serve(t, setup{Options: way.options}), "1")
			s = visit(reopened(s, first), "2")
			s = visit(reopened(s, first, second), "3")
			s = visit(reopened(s, second), "4")
			for _, n := range []string{"5", "6"} {
				next := serve(t, setup{Options: way.options, store: under(oncekey.Generate())})
				next.copyFrom(s)
				s = visit(next, n)
			}
		})
	}
}

func TestWhatHeldAKeyBeforeTheEncryptionStillDoes(t *testing.T) {
	t.Parallel()
	secret := oncehttp.Options{SecretScope: true, BindRandomKeys: true}
	status := request{line: "GET /status?key=" + randomKey}.with("Account: old")
	t.Run("a binding", func(t *testing.T) {
		s := serve(t, setup{Options: secret})
		s.send(paymentBy("old", randomKey))
		s = serve(t, setup{Options: secret, path: s.crashed(), store: under(oncekey.Generate())})
		assertBoundElsewhere(t, s.send(paymentBy("new", randomKey)))
		assert.Equal(t, 200, s.send(status).status)
		s.ran(0)
	})
	t.Run("work that a crash cut short", func(t *testing.T) {
		g := newGate(t)
		s := serve(t, setup{Options: secret, handler: g.handler})
		s.hold(g, paymentBy("old", randomKey))
		s = serve(t, setup{Options: secret, path: s.crashed(), store: under(oncekey.Generate())})
		assertBoundElsewhere(t, s.send(paymentBy("new", randomKey)))
		assert.Equal(t, "outcome_unknown", s.send(paymentBy("old", randomKey)).json()["code"])
		s.ran(0)
	})
	t.Run("a route's lock", func(t *testing.T) {
		g, opts := newGate(t), oncehttp.Options{SecretScope: true, Profile: oncehttp.Midaz()}
		s := serve(t, setup{Options: opts, handler: g.handler})
		s.hold(g, midazCommit)
		s = serve(t, setup{Options: opts, path: s.crashed(), store: under(oncekey.Generate())})
		assertLocked(t, s.send(midazCancel))
	})
}

func TestASecretScopeIsFoundAsAFormerOne(t *testing.T) {
	t.Parallel()
	keys := under(oncekey.Generate())
	s := serve(t, setup{Options: oncehttp.Options{SecretScope: true}, store: keys})
	first := s.send(payment)
	assert.Equal(t, 200, s.send(request{line: "GET /status?key=k"}).status)
	moved := oncehttp.Options{Scope: oncehttp.SharedScope, FormerScope: func(*http.Request) string { return "acme" }, SecretFormerScope: true}
	s = serve(t, setup{Options: moved, path: s.crashed(), store: keys})
	assertReplay(t, first, s.send(payment))
	assert.Equal(t, 200, s.send(request{line: "GET /status?key=k"}).status)
}

// onStart is an observer that is called after a reservation, and before its work.
type onStart func()

func (f onStart) Observe(_ context.Context, e onceward.Event) {
	if e.Type == onceward.EventStarted {
		f()
	}
}

// A copy stands for a replica that begins the encryption, and runs a duplicate in a new place.
func TestARequestLooksAgainIfADigestKeyCameWhileItReserved(t *testing.T) {
	t.Parallel()
	for name, way := range digested {
		other := serve(t, setup{Options: way.options, store: under(oncekey.Generate())})
		first := other.send(way.request("1"))
		var s *site
		opts := under(oncekey.Generate())
		opts.Observer = onStart(sync.OnceFunc(func() { s.copyFrom(other) }))
		s = serve(t, setup{Options: way.options, store: opts})
		assert.Equal(t, first.body, s.send(way.request("1")).body, name)
		s.ran(0)
		assert.Len(t, s.records(), len(other.records()), name)
	}
}
