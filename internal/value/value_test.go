package value

import (
	"encoding/json"
	"flag"
	"math"
	"math/big"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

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

type (
	Base struct {
		ID int `json:"id,omitempty"`
	}
	Tree struct {
		Kids []Tree
		Next *Tree
	}
	Loop struct {
		*Loop
		N int
	}
	Stamped struct {
		time.Time
		Amount int
	}
	hidden    struct{ Shown int }
	money     struct{ amount int }
	octet     byte
	writeOnly struct{}
	textOnly  struct{}
	readOnly  struct{}
	panicky   struct{ N int }
	folded    string
)

func (writeOnly) MarshalJSON() ([]byte, error) { return []byte("1"), nil }
func (textOnly) MarshalText() ([]byte, error)  { return nil, nil }
func (*readOnly) UnmarshalJSON([]byte) error   { return nil }
func (panicky) MarshalJSON() ([]byte, error)   { panic("boom") }
func (*panicky) UnmarshalJSON([]byte) error    { panic("boom") }
func (f folded) MarshalText() ([]byte, error)  { return []byte(strings.TrimSpace(string(f))), nil }
func (f *folded) UnmarshalText(b []byte) error { *f = folded(b); return nil }

func replay[T any](t require.TestingT, v T) (T, string) {
	require.NoError(t, Check[T]())
	text, err := Encode(v)
	require.NoError(t, err)
	got, err := Decode[T](text)
	require.NoError(t, err, "%s", text)
	return got, string(text)
}

func survives[T any](t *testing.T, v T, want string) {
	t.Helper()
	got, text := replay(t, v)
	assert.Equal(t, want, text)
	assert.Equal(t, v, got)
}

func TestValuesComeBackEqualFromReadableJSON(t *testing.T) {
	survives(t, struct{}{}, `{}`)
	survives(t, int64(math.MaxInt64), `9223372036854775807`)
	survives(t, []float64{0.1, 1e21, 5e-324}, `[0.1,1e+21,5e-324]`)
	survives(t, "<é>\n", `"<é>\n"`)
	survives(t, time.Second, `1000000000`)
	survives(t, [][]byte{nil, {}, {255}}, `[null,"","/w=="]`)
	survives(t, map[string][2]byte{"a": {1, 2}}, `{"a":"AQI="}`)
	survives(t, []octet{1}, `[1]`)
	survives(t, []map[int]bool{nil, {}, {2: true, -1: false}}, `[null,{},{"-1":false,"2":true}]`)
	survives(t, map[time.Duration]int{1: 2}, `{"1":2}`)
	survives(t, map[netip.Addr]big.Int{netip.IPv6Loopback(): *big.NewInt(7)}, `{"::1":7}`)
	survives(t, new(big.Int).Lsh(big.NewInt(1), 70), `1180591620717411303424`)
	survives(t, []*int{nil, new(0)}, `[null,0]`)
	survives(t, (*Base)(nil), `null`)
	survives(t, json.Number("1.0"), `1.0`)
	survives(t, json.RawMessage(`{"b": 1.0, "a": "\u0061"}`), `{"b": 1.0, "a": "\u0061"}`)
	survives(t, struct{ A, B json.RawMessage }{B: json.RawMessage("null")}, `{"B":null}`)
	survives(t, Tree{Kids: []Tree{{}}}, `{"Kids":[{"Kids":null,"Next":null}],"Next":null}`)
	survives(t, struct{ hidden }{hidden{1}}, `{"Shown":1}`)
	survives(t, []struct{ *Base }{{}, {&Base{}}}, `[{},{"id":0}]`)
	survives(t, struct{ ID, Id int }{1, 2}, `{"ID":1,"Id":2}`) //nolint:revive // names that differ in case alone
	survives(t, struct {
		Empty, Nil []int  `json:",omitempty"`
		N          int64  `json:"n,string"`
		Skipped    func() `json:"-"`
		_          struct{}
	}{Empty: []int{}, N: 5}, `{"Empty":[],"n":"5"}`)
}

func TestATimeKeepsItsInstantAndOffset(t *testing.T) {
	late := time.Date(2026, 3, 1, 23, 59, 59, 1, time.FixedZone("", -(9*3600+1800)))
	got, _ := replay(t, late)
	assert.Equal(t, "2026-03-01T23:59:59.000000001-09:30", got.Format(time.RFC3339Nano))
	wrapped, _ := replay(t, struct{ time.Time }{late})
	assert.True(t, late.Equal(wrapped.Time))
}

func TestArbitraryValuesComeBackEqual(t *testing.T) {
	type result struct {
		Base
		Text  string `json:",omitempty"`
		Small float32
		Large float64
		Count *uint64 `json:",omitzero"`
		Data  []byte  `json:",omitempty"`
		Rows  map[string][]int64
		Flags map[int8]*bool `json:",omitempty"`
	}
	rapid.Check(t, func(t *rapid.T) {
		v := rapid.Make[result]().Draw(t, "value")
		got, _ := replay(t, v)
		require.Equal(t, v, got)
	})
}

func TestLossyTypesAreRefusedByField(t *testing.T) {
	type clash struct {
		Base
		Other int `json:"id"`
	}
	type tagged struct {
		On bool `json:",string"`
	}
	type inlined struct {
		Rest map[string]int `json:",inline"`
	}
	for want, err := range map[string]error{
		".Prices[].amount: an unexported field": Check[struct{ Prices []*money }](),
		".Err: an interface":                    Check[struct{ Err error }](),
		"[]: an interface":                      Check[map[string]any](),
		".C: a chan":                            Check[struct{ C chan int }](),
		".F: a func":                            Check[struct{ F func() }](),
		"a complex128":                          Check[complex128](),
		"map key of type float64":               Check[map[float64]int](),
		`.Other: its JSON name "id"`:            Check[clash](),
		"add UnmarshalJSON":                     Check[writeOnly](),
		"add UnmarshalText":                     Check[textOnly](),
		"add MarshalJSON":                       Check[readOnly](),
		"value.Stamped.Time: the embedded":      Check[Stamped](),
		".Stamped.Time: the embedded":           Check[struct{ Stamped }](),
		".Int: the embedded *big.Int":           Check[struct{ *big.Int }](),
		"pointer to an unexported struct":       Check[struct{ *hidden }](),
		"embeds itself":                         Check[Loop](),
		"loses its precision":                   Check[*big.Float](),
		`.On: the "string" option`:              Check[tagged](),
		`.Rest: the "inline" option`:            Check[inlined](),
	} {
		assert.ErrorContains(t, err, want)
	}
}

func errorOf[T any](_ T, err error) error { return err }

func describeError(v any) error {
	_, _, err := Describe(v)
	return err
}

func TestLossyValuesAreErrors(t *testing.T) {
	cycle := new(Tree)
	cycle.Next = cycle
	for want, err := range map[string]error{
		".S[1]: the string is not valid UTF-8": errorOf(Encode(struct{ S []string }{[]string{"", "\xff"}})),
		"[key]: the string is not valid UTF-8": errorOf(Encode(map[string]int{"\xff": 1})),
		"invalid UTF-8":                        errorOf(Encode(folded("\xff"))),
		"no NaN":                               errorOf(Encode(math.NaN())),
		"no +Inf":                              errorOf(Encode(math.Inf(1))),
		"panicked: boom":                       errorOf(Encode(panicky{})),
		"cyclic":                               errorOf(Encode(cycle)),
		"pointer to a null":                    errorOf(Encode(new([]int))),
		"written alike":                        errorOf(Encode(map[folded]int{"a": 1, "a ": 2})),
		"not valid JSON":                       errorOf(Encode(json.RawMessage("{"))),
		"whole number of minutes":              errorOf(Encode(time.Unix(0, 0).In(time.FixedZone("", 61)))),
		"year":                                 errorOf(Encode(time.Date(10000, 1, 1, 0, 0, 0, 0, time.UTC))),
		"unexported field":                     errorOf(Encode(money{1})),
	} {
		assert.ErrorContains(t, err, want)
	}
}

func TestDecodeTakesWhatAnOperatorTypesButNeverGuesses(t *testing.T) {
	got, err := Decode[Base]([]byte(" {\"ID\": 7}\r\n"))
	require.NoError(t, err)
	assert.Equal(t, Base{7}, got)
	assert.NoError(t, errorOf(Decode[struct{}](nil)))

	for _, text := range []string{``, `null`, `{"id":1,"idd":7}`, `{"id":1.5}`, `{"id":1,"ID":2}`, `{"id":1} x`} {
		got, err := Decode[Base]([]byte(text))
		assert.ErrorContains(t, err, "cannot decode value.Base", text)
		assert.Zero(t, got)
	}
	assert.ErrorContains(t, errorOf(Decode[panicky]([]byte("1"))), "panicked: boom")
}

func TestDescribeTakesOnlyPlainValuesInInterfaces(t *testing.T) {
	text, _, err := Describe(struct {
		W writeOnly
		V any
	}{V: []any{nil, 1, "1", json.Number("1e400"), map[string]string{"a": "b"}, json.RawMessage("{}")}})
	require.NoError(t, err)
	assert.Equal(t, `{"W":1,"V":[null,1,"1",1e400,{"a":"b"},{}]}`, string(text))

	// Each of these has the JSON of another value.
	for _, v := range []any{Base{1}, []byte("a"), time.Second, time.Time{}, map[int]int{1: 1}, []Base{{1}}} {
		assert.ErrorContains(t, describeError([]any{v}), "loses the type", "%T", v)
	}
	assert.ErrorContains(t, describeError(json.Number("true")), "not a number")

	var cycle any
	cycle = &cycle
	assert.ErrorContains(t, describeError(cycle), "cyclic")
}
