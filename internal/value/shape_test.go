package value

import (
	"encoding/json"
	"fmt"
	"math/big"
	"net/netip"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type receipt struct {
	Base
	Amount int8  `json:"paid_amount"`
	Serial *uint `json:"serial,string"`
	At     time.Time
	Lines  []struct{ SKU string }
	Seen   map[int]bool
	Data   []byte
	Addr   netip.Addr
	Big    *big.Int
	Rate   json.Number
	Raw    json.RawMessage
}

var candidateBodies = []string{
	``, ` `, `null`, `@resp.json`, `ch_1`, `"ch_1"`, `7`, `-7`, `1.5`, `true`, `[]`, `[1]`, `["a"]`, `{}`, " {}\r\n", `{} x`, "\ufeff{}",
	`{"id":7}`, `{"ID":7}`, `{"id":null}`, `{"id":"7"}`, `{"idd":7}`, `{"id":1,"ID":2}`, `{"id":1,"id":1}`,
	`{"PaidAmount":127}`, `{"paid_amount":128}`, `{"serial":"5"}`, `{"serial":5}`, `{"serial":"-5"}`,
	`{"At":"2026-01-02T03:04:05Z"}`, `{"At":"2026-01-02"}`, `{"Lines":[{"sku":"a"}]}`, `{"Lines":[{"qty":1}]}`, `{"Lines":{}}`,
	`{"Seen":{"1":true}}`, `{"Seen":{"a":true}}`, `{"Data":"AQI="}`, `{"Data":"!"}`, `{"Addr":"::1"}`, `{"Addr":1}`,
	`{"Big":1}`, `{"Rate":1.0}`, `{"Rate":"1.0"}`, `{"Rate":[]}`, `{"Raw":[{}]}`,
}

func conformsAsDecodeDoes[T any](t *testing.T) {
	t.Helper()
	for _, body := range candidateBodies {
		_, want := Decode[T]([]byte(body))
		got := Conforms(Shape[T](), []byte(body))
		assert.Equal(t, want == nil, got == nil, "%s as %s: %v, but %v", body, Shape[T](), got, want)
	}
}

func TestConformsRefusesWhatDecodeDoes(t *testing.T) {
	conformsAsDecodeDoes[receipt](t)
	conformsAsDecodeDoes[*receipt](t)
	conformsAsDecodeDoes[string](t)
	conformsAsDecodeDoes[uint](t)
	conformsAsDecodeDoes[[]float32](t)
	conformsAsDecodeDoes[map[string]int](t)
	conformsAsDecodeDoes[json.RawMessage](t)
	conformsAsDecodeDoes[json.Number](t)
	conformsAsDecodeDoes[Tree](t)
}

func TestConformsSaysWhatIsWrongAndWhere(t *testing.T) {
	for body, want := range map[string]string{
		`@resp.json`:            "it is not valid JSON",
		`[]`:                    "it must be an object",
		`{"Lines":[{"qty":1}]}`: `no member "/Lines/0/qty"`,
		`{"Lines":[{"sku":1}]}`: `"/Lines/0/sku" must be a string`,
		`{"At":"today"}`:        `"/At" must be a time`,
		`{"paid_amount":300}`:   `"/paid_amount" must be a number that fits Go's int8`,
	} {
		assert.ErrorContains(t, Conforms(Shape[receipt](), []byte(body)), want)
	}
}

// Shapes are in users' files.
func TestShapesArePinned(t *testing.T) {
	assert.Equal(t, `?{"id":"i","paid_amount":"i8","serial,string":"u","At":"t","Lines":[{"SKU":"s"}],"Seen":["i","b"],`+
		`"Data":"y","Addr":"s","Big":"*","Rate":"n","Raw":"*"}`, Shape[*receipt]())
	assert.Equal(t, "UG", nameHash("I_D"))
	assert.Empty(t, Shape[struct{}]())
}

func TestAShapeThatSaysNothingRefusesNothing(t *testing.T) {
	for _, shape := range []string{``, `{"a`, `"from a later release"`, `[["s"],"s"]`} {
		assert.NoError(t, Conforms(shape, []byte(`7`)), shape)
	}
}

func TestLargeTypesGetCoarserShapes(t *testing.T) {
	type pointer *pointer
	for _, shape := range []string{Shape[Tree](), Shape[pointer]()} {
		assert.NotEmpty(t, shape)
		assert.LessOrEqual(t, len(shape), MaxShapeBytes)
	}
	deep := strings.Repeat(`{"Next":`, 50) + `null` + strings.Repeat(`}`, 50)
	assert.NoError(t, Conforms(Shape[Tree](), []byte(deep)))

	wide := func(n int) string {
		fields := make([]reflect.StructField, n)
		for i := range fields {
			fields[i] = reflect.StructField{Name: fmt.Sprint("Field", i), Type: reflect.TypeFor[Tree]()}
		}
		p, err := planFor(reflect.StructOf(fields), roundTrip)
		require.NoError(t, err)
		require.LessOrEqual(t, len(p.shape()), MaxShapeBytes)
		return p.shape()
	}
	assert.ErrorContains(t, Conforms(wide(100), []byte(`{"Feild7":{}}`)), `no member "/Feild7"`)
	for _, n := range []int{10, 100, 1000} {
		assert.NoError(t, Conforms(wide(n), []byte(`{"field_7":{"Kids":[]}}`)))
		assert.ErrorContains(t, Conforms(wide(n), []byte(`[]`)), "must be an object")
	}
}
