package bloom

import (
	"math"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/onceward/onceward/driver"
)

func TestAFilterHasAllThatWasAddedAndFewOthers(t *testing.T) {
	const ids = 100_000
	f := New(ids)
	nth := func(scope string, n int) driver.ID { return driver.ID{Scope: scope, Key: strconv.Itoa(n)} }
	for n := 0; n < ids; n += 2 {
		f.Add(nth("acme", n))
		f.AddKey("acme", []byte(strconv.Itoa(n+1)))
	}
	lacked, otherKeys, otherScopes := 0, 0, 0
	for n := range ids {
		if f.Lacks(nth("acme", n)) {
			lacked++
		}
		if !f.Lacks(nth("acme", ids+n)) {
			otherKeys++
		}
		if !f.Lacks(nth("globex", n)) {
			otherScopes++
		}
	}
	assert.Zero(t, lacked)
	assert.Less(t, otherKeys, ids/100)
	assert.Less(t, otherScopes, ids/100)
}

func TestAFilterIsNeverEmptyOrHuge(t *testing.T) {
	assert.Len(t, New(-1).words, minWords)
	assert.Len(t, New(math.MaxInt64).words, maxWords)
}
