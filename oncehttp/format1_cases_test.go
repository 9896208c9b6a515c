package oncehttp_test

import (
	"compress/gzip"
	"io"
	"strings"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
)

// A format1Case is a request that testdata/format1.db.gz has a record of. Its name
// is its scope. Do not edit these: the file cannot be written again.
type format1Case struct {
	profile oncehttp.Profile
	request request
}

const (
	format1Path = "/v1/organizations/o/ledgers/l/transactions/json"
	rackForm    = "i[][sku]=a&i[][qty]=5&i[][sku]=b"
)

func format1Cases() map[string]format1Case {
	const form, versioned = "Content-Type: application/x-www-form-urlencoded", "Content-Type: application/json; version=2"
	std, stripe, midaz := oncehttp.DefaultProfile(), oncehttp.Stripe(), oncehttp.Midaz()
	zipped := storedGzip(`{"amount":10}`)
	return map[string]format1Case{
		"plain":              {std, post("/pay", `{"amount":10}`, keyK)},
		"parameters":         {std, post("/pay", `{"amount":10}`, keyK, versioned)},
		"gzip":               {std, post("/pay", zipped, keyK, "Content-Encoding: gzip")},
		"form":               {std, post("/pay?"+rackForm, rackForm, keyK, form)},
		"large":              {std, post("/pay", `{"memo": "`+strings.Repeat("m", 10<<20)+`"}`, keyK)},
		"repeated key":       {std, post("/pay", "{}", "Idempotency-Key: b, b")},
		"undefined":          {std, post("/pay", `{"amount":10}`, "Idempotency-Key: undefined")},
		"undefined member":   {oncehttp.Tracer(), post("/pay", `{"requestId":"undefined"}`)},
		"member and header":  {oncehttp.Tracer(), post("/pay", `{"requestId":"m"}`, keyK)},
		"account":            {stripe, post("/pay", "amount=10", keyK, form, "Stripe-Account: acct_1")},
		"account, repeated":  {stripe, post("/pay", "amount=10", "Idempotency-Key: b, b", form, "Stripe-Account: acct_1")},
		"account, released":  {stripe, post("/pay", "amount=10", keyK, form, "Stripe-Account: acct_1", "Answer: 429")},
		"derived":            {midaz, post(format1Path, `{"amount":10}`)},
		"derived parameters": {midaz, post(format1Path, `{"amount":10}`, versioned)},
		"derived gzip":       {midaz, post(format1Path, zipped, "Content-Encoding: gzip")},
		"derived form":       {midaz, post(format1Path, rackForm, form)},
		"derived, header":    {midaz, post(format1Path, `{"amount":10}`, keyK)},
	}
}

func (c format1Case) options() oncehttp.Options {
	return oncehttp.Options{Profile: c.profile, TTL: onceward.Forever, MaxRequestBytes: 12 << 20}
}

// storedGzip returns text in one uncompressed block, written out by hand so that
// its bytes do not depend on the Go release.
func storedGzip(text string) string {
	size := string([]byte{byte(len(text)), 0})
	block := "\x01" + size + string([]byte{^size[0], ^size[1]}) + text
	trailer := gzipNamed(text, "")
	return "\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff" + block + trailer[len(trailer)-8:]
}

// gzipNamed compresses text. The name makes the bytes differ, as a timestamp would.
func gzipNamed(text, name string) string {
	var packed strings.Builder
	zip := gzip.NewWriter(&packed)
	zip.Name = name
	_, _ = io.WriteString(zip, text) // a Builder does not fail
	_ = zip.Close()
	return packed.String()
}
