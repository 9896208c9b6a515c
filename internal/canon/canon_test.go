package canon

import (
	"bytes"
	"encoding/json"
	"flag"
	"fmt"
	"maps"
	"math/big"
	"mime/multipart"
	"net/url"
	"os"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/go-json-experiment/json/jsontext"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

// Properties are seeded; -rapid.seed=0 picks a random seed instead.
func TestMain(m *testing.M) {
	if err := flag.Set("rapid.seed", "1"); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

func digestOf(t require.TestingT, text string) Digest {
	d, err := JSON([]byte(text), nil)
	require.NoError(t, err, text)
	return d
}

// drawValue draws from few values, so that near misses are common.
func drawValue(t *rapid.T, depth int) any {
	words := rapid.SampledFrom([]string{"", "a", "b", "é\n", "s\x01a", strings.Repeat("x", maxInline-6)})
	inner := rapid.Custom(func(t *rapid.T) any { return drawValue(t, depth-1) })
	switch rapid.IntRange(0, 2+2*min(depth, 1)).Draw(t, "kind") {
	case 0:
		return rapid.SampledFrom([]any{nil, true, false}).Draw(t, "literal")
	case 1:
		return rapid.IntRange(-10, 10).Draw(t, "number")
	case 2:
		return words.Draw(t, "string")
	case 3:
		return rapid.SliceOfN(inner, 0, 3).Draw(t, "array")
	}
	return rapid.MapOfN(words, inner, 0, 3).Draw(t, "object")
}

func drawSpelling(t *rapid.T, v any) string {
	var items []string
	switch v := v.(type) {
	case int:
		return fmt.Sprintf(rapid.SampledFrom([]string{"%d", "%d.00", "%dE-0", " %d\n"}).Draw(t, "format"), v)
	case string:
		for _, r := range v {
			if r < ' ' || len(v) < 9 && rapid.Bool().Draw(t, "escape") {
				items = append(items, fmt.Sprintf(`\u%04X`, r))
			} else {
				items = append(items, string(r))
			}
		}
		return `"` + strings.Join(items, "") + `"`
	case []any:
		for _, item := range v {
			items = append(items, drawSpelling(t, item))
		}
		return "[" + strings.Join(items, ", ") + "]"
	case map[string]any:
		for _, name := range rapid.Permutation(slices.Sorted(maps.Keys(v))).Draw(t, "order") {
			items = append(items, drawSpelling(t, name)+":"+drawSpelling(t, v[name]))
		}
		return "{" + strings.Join(items, ",") + "}"
	case nil:
		return "null"
	}
	return fmt.Sprint(v)
}

func TestDigestsAreEqualExactlyWhenJSONValuesAre(t *testing.T) {
	seen := map[Digest]any{}
	rapid.Check(t, func(t *rapid.T) {
		for range 10 {
			v := drawValue(t, 3)
			d := digestOf(t, drawSpelling(t, v))
			require.Equal(t, d, digestOf(t, drawSpelling(t, v)))
			if other, ok := seen[d]; ok {
				require.Equal(t, other, v)
			}
			seen[d] = v
		}
	})
}

func TestExponentsAddLikeBigIntegers(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		written := rapid.StringMatching(`[-+]?0{0,2}(9{16,22}|10{16,22}|[0-9]{1,25})[0-9]?`).Draw(t, "exponent")
		shift := rapid.Int64Range(-1e9, 1e9).Draw(t, "shift")
		sum, _ := new(big.Int).SetString(written, 10)
		want := ""
		if sum.Add(sum, big.NewInt(shift)).Sign() != 0 {
			want = "e" + sum.String()
		}
		require.Equal(t, want, string(appendExponent(nil, []byte(written), shift)))
	})
}

// If the form of an object were as long as its content, each level above would move all of it.
func TestDeepObjectsKeepAShortCanonicalForm(t *testing.T) {
	var p jsonParser
	text := strings.Repeat(`{"z":`, MaxDepth) + `"` + strings.Repeat("x", 1<<16) + `"` + strings.Repeat(`,"a":1}`, MaxDepth)
	require.NoError(t, p.parse([]byte(text), nil))
	require.LessOrEqual(t, len(p.out), maxInline+3)
}

func TestMultipartFromARealWriterDependsOnContentAlone(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		contents := rapid.SliceOfN(rapid.StringMatching(`[-\r\nab]{0,8}`), 1, 4).Draw(t, "contents")
		digest := func() Digest {
			var body bytes.Buffer
			w := multipart.NewWriter(&body) // with a random boundary
			for _, content := range contents {
				require.NoError(t, w.WriteField("field", content))
			}
			require.NoError(t, w.Close())
			return Multipart(InMemory(body.Bytes()), w.Boundary(), true).Current
		}
		first := digest()
		require.Equal(t, first, digest())
		contents[0] += rapid.SampledFrom([]string{"\r", "\n", "\r\n", "-"}).Draw(t, "suffix")
		require.NotEqual(t, first, digest())
	})
}

func FuzzJSON(f *testing.F) {
	for _, seed := range []string{`{"b":[1.50e3,null],"a":"\u00e9"}`, `{"a":1,"a":2}`, `-0.0e-0`, `"\ud800"`, `[] []`} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		original := string(text)
		got, err := JSON(text, nil)
		require.Equal(t, original, string(text), "the input was changed")
		if len(text) > 2*MaxDepth {
			return
		}
		require.Equal(t, jsontext.Value(text).IsValid(), err == nil)
		if err != nil {
			return
		}
		var v any
		dec := json.NewDecoder(bytes.NewReader(text))
		dec.UseNumber()
		require.NoError(t, dec.Decode(&v))
		respelled, err := json.Marshal(v)
		require.NoError(t, err)
		require.Equal(t, got, digestOf(t, string(respelled)))
	})
}

func FuzzForm(f *testing.F) {
	f.Add("a=1&b=2&a=3", "b=%32&a=1&a=3")
	f.Add("a=1&a=2", "a=2&a=1")
	f.Add("a=%zz", "a;b")
	f.Fuzz(func(t *testing.T, a, b string) {
		digestA, okA := Form(a)
		digestB, okB := Form(b)
		if !okA || !okB {
			return
		}
		valuesA, err := url.ParseQuery(a)
		require.NoError(t, err)
		valuesB, err := url.ParseQuery(b)
		require.NoError(t, err)
		if !reflect.DeepEqual(valuesA, valuesB) {
			require.NotEqual(t, digestA.Current, digestB.Current)
		}
		// Encode would give a bare name its "=".
		if !slices.ContainsFunc(strings.Split(a, "&"), func(pair string) bool { return !strings.Contains(pair, "=") }) {
			respelled, _ := Form(valuesA.Encode())
			require.Equal(t, digestA.Former, respelled.Former)
		}
	})
}

// Parsers are pooled and read the caller's bytes in place, also after an error.
func TestConcurrentCallsMayShareTheirInput(t *testing.T) {
	good, bad := []byte(`{"b":{"\u0061":[1]},"a":"x"}`), []byte(`{"b":{"a":[1,`)
	want := digestOf(t, string(good))
	var wg sync.WaitGroup
	for range 4 {
		wg.Go(func() {
			for range 100 {
				_, err := JSON(bad, nil)
				assert.Error(t, err)
				got, _ := JSON(good, nil)
				assert.Equal(t, want, got)
			}
		})
	}
	wg.Wait()
}
