package redact_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/onceward/onceward/internal/redact"
)

func TestCredentialHeadersAreKnownInAnySpelling(t *testing.T) {
	for _, name := range []string{
		"Authorization", "set-cookie", "Set-Cookie2", "Authentication-Info", "X-API-Key", "x_api_key", "Access-Token",
		"X-Auth-Token", "X-Amz-Security-Token", "X-CSRFToken", "X-Subject-Token", "X-Hook-Secret", "Token",
	} {
		assert.True(t, redact.CredentialHeader(name), name)
	}
	for _, name := range []string{
		"Location", "Idempotency-Key", "WWW-Authenticate", "X-Next-Page-Token", "X-Ms-Continuation-Token", "X-Api-Key-Id", "ETag", "",
	} {
		assert.False(t, redact.CredentialHeader(name), name)
	}
}
