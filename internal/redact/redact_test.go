package redact

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestSecretsInURLsAreReplacedAndTheRestStays(t *testing.T) {
	for text, want := range map[string]string{
		`Post "https://bank.example/pay?api_key=s3&n=1": EOF`: `Post "https://bank.example/pay?REDACTED": EOF`,
		`Get "https://bank.example/?q=a b&key=s3": EOF`:       `Get "https://bank.example/?REDACTED": EOF`,
		`dialing postgres://app:s3@cr@db.example/orders`:      `dialing postgres://REDACTED@db.example/orders`,
		`HTTP://a.example?s3 and http://b.example#token=s3`:   `HTTP://a.example?REDACTED and http://b.example#REDACTED`,
		`POST /pay?api_key=s3 answered 500`:                   `POST /pay?REDACTED answered 500`,
		`Post "https://bank.example/pay": EOF`:                `Post "https://bank.example/pay": EOF`,
		`was it paid and/or sent? ask ops@bank.example`:       `was it paid and/or sent? ask ops@bank.example`,
	} {
		assert.Equal(t, want, URLs(text))
		assert.Equal(t, want, URLs(want), "redacting twice changes nothing more")
	}
}
