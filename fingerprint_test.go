package onceward

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/internal/canon"
)

func jsonPrint(text string) Fingerprint { return FingerprintJSON([]byte(text), JSONRules{}) }

func multipartPrint(boundary, body string) Fingerprint {
	return FingerprintBody("Multipart/Form-Data; Boundary="+boundary, []byte(body), JSONRules{})
}

func formPart(name, content string) string {
	return fmt.Sprintf("Content-Disposition: form-data; name=%q\r\n\r\n%s", name, content)
}

func multipartBody(boundary string, parts ...string) string {
	return "--" + boundary + "\r\n" + strings.Join(parts, "\r\n--"+boundary+"\r\n") + "\r\n--" + boundary + "--\r\n"
}

// assertPrintGroups checks that inputs share a fingerprint exactly if they share a group.
func assertPrintGroups(t *testing.T, fingerprint func(string) Fingerprint, groups [][]string) {
	t.Helper()
	seen := map[Fingerprint]string{}
	for _, group := range groups {
		first := fingerprint(group[0])
		if other, taken := seen[first]; taken {
			t.Errorf("%q and %q share a fingerprint", other, group[0])
		}
		seen[first] = group[0]
		for _, same := range group[1:] {
			assert.Equal(t, first.String(), fingerprint(same).String(), "%q and %q", group[0], same)
		}
	}
}

func TestFingerprintJSONCountsTheValueAndNotItsSpelling(t *testing.T) {
	nines, zeros := strings.Repeat("9", 40), strings.Repeat("0", 40)
	assertPrintGroups(t, jsonPrint, [][]string{
		{`{"a":1,"b":{"c":2,"d":3}}`, "\r\n{ \"b\" : {\"d\":3,\t\"c\":2}, \"\\u0061\":1 }\n"},
		{`"é/😀"`, `"\u00E9\/\ud83d\ude00"`}, {`"e\u0301/😀"`},
		{`10`, `10.0`, `1e1`, `1E+01`, `100e-1`, `0.010e3`}, {`-10`}, {`"10"`}, {`1`}, {`0.1`},
		{`0`, `-0`, `0.000`, `-0e` + nines},
		{`9007199254740992`}, {`9007199254740993`}, {`0.10000000000000000001`},
		{`1e1` + zeros, `10e` + nines}, {`1e` + nines, `0.1e1` + zeros}, {`1e-` + nines, `10e-1` + zeros},
		{`1e1000000000000000000`, `10e999999999999999999`}, {`1e999999999999999999`, `0.1e1000000000000000000`},
		{`[1,2]`}, {`[2,1]`}, {`[12]`}, {`[[1],2]`}, {`[[1,2]]`}, {`["a","b"]`}, {`["ab"]`}, {`{"a":"b"}`},
		{`{}`}, {`[]`}, {`""`}, {`null`}, {`false`}, {`true`}, {`{"a":null}`}, {`{"A":null}`},
	})
}

func TestFingerprintJSONThatWouldLoseSomethingCountsByteForByte(t *testing.T) {
	nested := func(n int) string { return strings.Repeat("[", n) + strings.Repeat("]", n) }
	for _, text := range []string{
		``, ` `, `{"a":1,"a":2}`, `[{"a":1,"b":0,"\u0061":1}]`, "\"\xff\"", "{\"\xff\":1}", `"\ud800"`, `{"\udc00":1}`,
		`{} {}`, `1 x`, `1,`, `{"a":1`, `{"a"}`, `{1:2}`, `[1,]`, `[}`, `01`, `1.`, `NaN`, "\ufeff{}",
		nested(canon.MaxDepth + 1), strings.Repeat("[", 1<<20),
	} {
		assert.Equal(t, FingerprintBytes([]byte(text)), jsonPrint(text), "%.40q", text)
	}
	assert.Equal(t, jsonPrint(nested(canon.MaxDepth)), jsonPrint(" "+nested(canon.MaxDepth)))
}

func TestFingerprintRulesIgnoreMembersAndApplyDefaults(t *testing.T) {
	rules, err := NewJSONRules(
		[]string{"/at", "/a~1b~0", "/list/0", "/list/1/id"},
		map[string]string{"/currency": `"usd"`, "/opts": `{"tries":3}`, "/opts/tries": "3"})
	require.NoError(t, err)
	assertPrintGroups(t, func(s string) Fingerprint { return FingerprintJSON([]byte(s), rules) }, [][]string{
		{`{}`, `{"at":[1]}`, `{"a/b~":1}`, `{"currency":"\u0075sd"}`, `{"opts":{}}`, `{"opts":{"tries":3.0}}`},
		{`{"currency":"eur"}`}, {`{"currency":null}`}, {`{"opts":{"tries":4}}`},
		{`{"x":{"at":1}}`}, {`{"x":{"at":2}}`}, {`{"at":1,"at":1}`},
		{`{"list":[1,{"id":1,"n":1}]}`, `{"list":[2,{"n":1}]}`}, {`{"list":[1]}`}, {`{"list":[]}`},
	})
	assert.Equal(t, jsonPrint(`{"n":1}`), FingerprintJSON([]byte(`{"n":1,"currency":"usd"}`), rules),
		"a new rule keeps the fingerprints of earlier requests")
}

func TestFingerprintRulesRefuseMistakes(t *testing.T) {
	for _, pointer := range []string{"", "sent_at", "/a~2"} {
		_, err := NewJSONRules([]string{pointer}, nil)
		assert.ErrorContains(t, err, "not a JSON Pointer")
		assert.ErrorIs(t, err, ErrInvalid)
	}
	_, err := NewJSONRules(nil, map[string]string{"/currency": "usd"})
	assert.ErrorContains(t, err, `"/currency" is not a JSON text`)
	_, err = NewJSONRules([]string{"/a"}, map[string]string{"/a": "1"})
	assert.ErrorContains(t, err, "also has a default")
}

func TestFingerprintFormCountsTheOrderOfValuesButNotOfNames(t *testing.T) {
	assertPrintGroups(t, FingerprintForm, [][]string{
		{"", "&"}, {"dry=1"}, {"dry="}, {"dry"}, {"="},
		{"a=1&b=2&a=3", "b=2&a=1&a=3", "%61=1&&a=3&b=%32&"}, {"a=3&b=2&a=1"},
		{"a=x+y", "a=x%20y"}, {"a=x%2By", "a=x%2by"}, {"a=1&b=2"}, {"a=1%26b=2"}, {"a=%ff"}, {"a=%fe"},
	})
	for _, lossy := range []string{"a=%zz", "%=1", "a=1;b=2", strings.Repeat("a&", canon.MaxFields+1)} {
		assert.Equal(t, FingerprintBytes([]byte(lossy)), FingerprintForm(lossy), "%.40q", lossy)
	}
}

func TestFingerprintCountsTheOrderOfFieldsThatWriteToOneValue(t *testing.T) {
	groups := [][]string{
		{"i[][sku]=a&i[][qty]=5&i[][sku]=b&n=1", "n=1&i[][sku]=a&i[][qty]=5&i[][sku]=b", "i[][sku]=a&n=1&i[][qty]=5&i[][sku]=b"},
		{"i[][sku]=a&i[][sku]=b&i[][qty]=5&n=1"},
		{"o[i][][a]=1&o[i][][b]=2&o[id]=3", "o[id]=3&o[i][][a]=1&o[i][][b]=2"}, {"o[i][][b]=2&o[i][][a]=1&o[id]=3"},
		{"a[]=x&a[0]=y"}, {"a[0]=y&a[]=x"},
		{"a[ ]=x&a[0]=y"}, {"a[0]=y&a[ ]=x"},
		{"a=1&a[b]=2&ab=3", "ab=3&a=1&a[b]=2"}, {"a[b]=2&a=1&ab=3"},
		{"a[b]x=1&a[b]y=2"}, {"a[b]y=2&a[b]x=1"},
		{"a.b=1&a_b=2"}, {"a_b=2&a.b=1"},
		{"a[b=1&a_b=2"}, {"a_b=2&a[b=1"},
		{"[a]=1&a=2"}, {"a=2&[a]=1"},
		{"m[a]=1&m[b]=2&m[tags][]=x&m[tags][]=y&e[]=z", "e[]=z&m[tags][]=x&m[b]=2&m[tags][]=y&m[a]=1"},
		{"i[0][sku]=a&i[0][qty]=5&i[1][sku]=b", "i[1][sku]=b&i[0][qty]=5&i[0][sku]=a"},
	}
	assertPrintGroups(t, FingerprintForm, groups)
	assertPrintGroups(t, func(form string) Fingerprint {
		var parts []string
		for pair := range strings.SplitSeq(form, "&") {
			name, value, _ := strings.Cut(pair, "=")
			parts = append(parts, formPart(name, value))
		}
		return multipartPrint("B", multipartBody("B", parts...))
	}, groups)
}

func TestFingerprintMultipartCountsPartsButNotTheBoundary(t *testing.T) {
	a, a2, b := formPart("a", "1"), formPart("a", "2"), formPart("b", "2")
	body := multipartBody("X", a, b)
	assertPrintGroups(t, func(s string) Fingerprint {
		return multipartPrint(s[strings.Index(s, "--")+2:][:1], s)
	}, [][]string{
		{
			body, multipartBody("Y", a, b), multipartBody("Z", b, a), "\r\n" + body, strings.TrimSpace(body),
			strings.ReplaceAll(body, "\r\n", "\n"), strings.ReplaceAll(body, "Content-Disposition: ", "content-disposition:"),
		},
		{multipartBody("X", a, a2)}, {multipartBody("X", a2, a)}, {multipartBody("X", a)}, {multipartBody("X", a+"\r\n")},
		{multipartBody("X", "P: 1\r\nQ: 2\r\n"+a), multipartBody("Y", "Q: 2\r\nP: 1\r\n"+a)},
		{multipartBody("X", "P: 2\r\nQ: 2\r\n"+a)},
		{multipartBody("X", strings.Replace(a, `"a"`, `"a"; filename="f"`, 1))},
		{"preamble\r\n" + body}, {body + "epilogue"},
	})

	mixed := func(boundary string, parts ...string) Fingerprint {
		return FingerprintBody("multipart/mixed; boundary="+boundary, []byte(multipartBody(boundary, parts...)), JSONRules{})
	}
	assert.Equal(t, mixed("X", a, b), mixed("Y", a, b))
	assert.NotEqual(t, mixed("X", a, b), mixed("X", b, a), "outside forms, order has meaning")
}

func TestFingerprintMultipartThatDoesNotParseCountsWithItsBoundary(t *testing.T) {
	a := formPart("a", "1")
	for _, body := range []string{
		"--X\r\n" + a, "--X\r\n" + a + "\r\n--X\r\nContent-", "--X\r\n" + a + "\r\n--X--more", "--X\r\n" + a + "\n--X--",
		multipartBody("X", "no colon\r\n"+a), multipartBody("X", "P: 1\r\n folded: 2\r\n"+a), multipartBody("X", "P: 1\nQ: 2\r\n"+a),
		multipartBody("X", formPart("", "1")),
		multipartBody("X", strings.Repeat("P: 1\r\n", canon.MaxPartHeaders)+a),
		multipartBody("X", slices.Repeat([]string{"\r\n"}, canon.MaxFields+1)...),
	} {
		assert.NotEqual(t, multipartPrint("X", body), multipartPrint("Y", strings.ReplaceAll(body, "X", "Y")), "%.80q", body)
		assert.NotEqual(t, multipartPrint("X", body), multipartPrint("Y", body), "%.80q", body)
	}
}

func TestFingerprintBodyChoosesByMediaType(t *testing.T) {
	raw := FingerprintBytes([]byte("1"))
	for contentType, want := range map[string]Fingerprint{
		"application/json": jsonPrint("1"), " Application/JSON ; charset=UTF-8": jsonPrint("1"),
		"application/merge-patch+JSON": jsonPrint("1"), "application/X-WWW-form-urlencoded;": FingerprintForm("1"),
		"": raw, "text/plain; x=+json": raw, "application/json-seq": raw, "multipart/mixed; boundary": raw,
	} {
		assert.Equal(t, want, FingerprintBody(contentType, []byte("1"), JSONRules{}), contentType)
	}
}

func TestFingerprintsOfDifferentKindsNeverCollide(t *testing.T) {
	assert.NotEqual(t, jsonPrint("0"), FingerprintBytes([]byte("0")), "0 is its own canonical form")
	empty := map[string]bool{}
	for _, f := range []Fingerprint{{}, NoFingerprint, FingerprintBytes(nil), FingerprintForm(""), FingerprintParts()} {
		empty[f.String()] = true
	}
	assert.Len(t, empty, 5)
}

func TestFingerprintValueIsThatOfItsJSON(t *testing.T) {
	type charge struct {
		Amount int64          `json:"amount"`
		Memo   string         `json:"memo,omitempty"`
		Extra  map[string]any `json:"extra"`
	}
	v := charge{Amount: 9007199254740993, Extra: map[string]any{"a": []any{1, 2.5, nil, json.Number("1e1")}, "b": []string{"x"}}}
	want := jsonPrint(`{"extra":{"a":[1,2.5,null,10],"b":["x"]},"amount":9007199254740993}`)
	for _, same := range []any{v, &v} {
		got, err := FingerprintValue(same, JSONRules{})
		require.NoError(t, err)
		assert.Equal(t, want, got)
	}
}

func TestFingerprintValueRefusesWhatItCannotSee(t *testing.T) {
	type money struct{ amount int }
	for _, v := range []any{money{5}, map[string]any{"price": money{5}}, []any{[]any{&money{5}}}} {
		f, err := FingerprintValue(v, JSONRules{})
		assert.ErrorContains(t, err, "money.amount")
		assert.ErrorIs(t, err, ErrInvalid)
		assert.True(t, f.isZero())
	}
}

func TestFingerprintMismatchNamesTheFirstPartThatDiffers(t *testing.T) {
	request := func(values ...string) Fingerprint {
		var parts []Part
		for i, v := range values {
			parts = append(parts, Part{fmt.Sprint("part", i), FingerprintBytes([]byte(v))})
		}
		return FingerprintParts(parts...)
	}
	first := request("POST", "/orders/1/cancel", "")
	stored, ok := parseStoredFingerprint(first.appendStored(nil))
	require.True(t, ok)
	assert.True(t, first.Equal(stored))
	_, differs := first.mismatch(stored)
	assert.False(t, differs)

	sameTags := first
	sameTags.sum[0]++
	for f, want := range map[Fingerprint]string{
		request("POST", "/orders/2/cancel", "dry=1"): "part1",
		request("POST", "/orders/1/cancel", "dry=1"): "part2",
		request("POST", "/orders/1/cancel", "", "x"): "part3",
		request("POST", "/orders/1/cancel"):          "",
		NoFingerprint:                                "",
		sameTags:                                     "",
	} {
		part, differs := f.mismatch(stored)
		assert.True(t, differs)
		assert.Equal(t, want, part)
	}
	part, _ := first.mismatch(NoFingerprint)
	assert.Empty(t, part)

	many := slices.Repeat([]string{"x"}, maxTaggedParts+1)
	stored, ok = parseStoredFingerprint(request(many...).appendStored(nil))
	require.True(t, ok)
	many[maxTaggedParts] = "y"
	_, differs = request(many...).mismatch(stored)
	assert.True(t, differs, "parts without a tag still count")
}

func TestFingerprintPartsDoesNotHideAZeroFingerprint(t *testing.T) {
	assert.True(t, FingerprintParts(Part{"a", NoFingerprint}, Part{Name: "b"}).isZero())
}

func TestFingerprintSurvivesStorage(t *testing.T) {
	for _, f := range []Fingerprint{NoFingerprint, jsonPrint("1")} {
		b := f.appendStored(nil)
		got, ok := parseStoredFingerprint(b)
		clear(b)
		assert.True(t, ok)
		assert.Equal(t, f, got)
	}
	for _, size := range []int{1, 31, 33, 32 + (maxTaggedParts+1)*partTagSize} {
		_, ok := parseStoredFingerprint(make([]byte, size))
		assert.False(t, ok, "%d bytes", size)
	}
}
