package onceward

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"strings"
	"testing"
)

// benchBesideSHA256 measures the fingerprint of body and, as its baseline, a plain hash.
func benchBesideSHA256(b *testing.B, contentType, text string) {
	body := []byte(text)
	run := func(name string, f func()) {
		b.Run(name, func(b *testing.B) {
			b.SetBytes(int64(len(body)))
			b.ReportAllocs()
			for b.Loop() {
				f()
			}
		})
	}
	run("sha256", func() { sha256.Sum256(body) })
	run("fingerprint", func() { FingerprintBody(contentType, body, JSONRules{}) })
}

func BenchmarkFingerprintBytes(b *testing.B) {
	benchBesideSHA256(b, "", strings.Repeat("x", 512))
}

func BenchmarkFingerprintJSON(b *testing.B) {
	const item = `{"sku":"A-1042-blue","quantity":2,"price":19.90,"gift":false,"note":"leave it at the door"}`
	order := func(items int) string {
		return `{"currency":"usd","amount":1990,"items":[` + strings.Repeat(item+",", items-1) + item + `]}`
	}
	var tiny strings.Builder
	for i := 0; tiny.Len() < 10<<20; i++ {
		fmt.Fprintf(&tiny, `"%x":1,`, i)
	}
	// The two of 10 MB take the most memory for their size. The last two cost the same
	// per byte only if nothing in them is quadratic.
	for _, c := range [][2]string{
		{"500B", order(5)},
		{"1MB", order(11_000)},
		{"10MB of members", "{" + tiny.String() + `"":1}`},
		{"10MB of numbers", "[" + strings.Repeat("10,", 10<<20/3) + "10]"},
		{"deep", strings.Repeat(`{"z":`, 999) + `"` + strings.Repeat("x", 1<<20) + `"` + strings.Repeat(`,"a":1}`, 999)},
		{"exponent", "10e" + strings.Repeat("9", 1<<20)},
	} {
		b.Run(c[0], func(b *testing.B) { benchBesideSHA256(b, "application/json", c[1]) })
	}
}

func BenchmarkFingerprintForm(b *testing.B) {
	benchBesideSHA256(b, "application/x-www-form-urlencoded", "currency=usd&amount=1990&customer=cus_1042&memo=two+shirts&capture=true")
}

func BenchmarkFingerprintMultipart(b *testing.B) {
	const boundary = "8d1f0c7a5be24f6e"
	benchBesideSHA256(b, "multipart/form-data; boundary="+boundary,
		multipartBody(boundary, formPart("title", "receipt"), formPart("file", strings.Repeat("a line of text\n", 4096))))
}

// BenchmarkFingerprintReader shows, in B/op, that an upload is not taken into memory.
func BenchmarkFingerprintReader(b *testing.B) {
	body := bytes.NewReader([]byte(multipartBody("B", formPart("file", strings.Repeat("a line of text\n", 4<<20)))))
	b.SetBytes(body.Size())
	b.ReportAllocs()
	for b.Loop() {
		if _, err := FingerprintReader("multipart/form-data; boundary=B", body, body.Size(), JSONRules{}); err != nil {
			b.Fatal(err)
		}
	}
}

func BenchmarkFingerprintParts(b *testing.B) {
	f := FingerprintBytes(nil)
	b.ReportAllocs()
	for b.Loop() {
		FingerprintParts(Part{"method", f}, Part{"path", f}, Part{"query", f}, Part{"media type", f}, Part{"body", f})
	}
}

func BenchmarkFingerprintValue(b *testing.B) {
	charge := struct {
		Amount             int64
		Currency, Customer string
	}{1990, "usd", "cus_1042"}
	b.ReportAllocs()
	for b.Loop() {
		if _, err := FingerprintValue(charge, JSONRules{}); err != nil {
			b.Fatal(err)
		}
	}
}
