package proxy

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"
)

var (
	headerName = regexp.MustCompile(`^[\w-]+$`)
	// credentialName matches the usual names of headers that hold a secret.
	credentialName = regexp.MustCompile(`(?i)(authorization|cookie|api[-_]?key|token|secret|password)$`)
)

// HeaderScope takes the scope from a header that a gateway in front has set.
func HeaderScope(name string) (func(*http.Request) string, error) {
	valueOf, err := headerValue(name)
	if err == nil && credentialName.MatchString(strings.TrimSpace(name)) {
		return nil, fmt.Errorf("%q holds a credential, and a scope is stored in the clear; use --scope-credential", name)
	}
	return valueOf, err
}

// CredentialScope makes the scope a digest of a header that holds a credential.
// The digest is part of the file format: another would run retries again.
func CredentialScope(name string) (func(*http.Request) string, error) {
	valueOf, err := headerValue(name)
	if err != nil {
		return nil, err
	}
	hasScheme := strings.EqualFold(strings.TrimSpace(name), "Authorization")
	return func(r *http.Request) string {
		credential := valueOf(r)
		if credential == "" {
			return ""
		}
		// To the upstream, "bearer  x" is the caller that "Bearer x" is.
		if scheme, rest, ok := strings.Cut(credential, " "); ok && hasScheme {
			credential = strings.ToLower(scheme) + " " + strings.TrimSpace(rest)
		}
		// The prefix keeps this apart from the digest that the upstream may hold.
		sum := sha256.Sum256([]byte("onceward scope\x00" + credential))
		return "sha256:" + hex.EncodeToString(sum[:])
	}, nil
}

// HeaderName reads the name of a header as a user typed it.
func HeaderName(text string) (string, error) {
	name := http.CanonicalHeaderKey(strings.TrimSpace(text))
	if !headerName.MatchString(name) {
		// Not quoted: a whole header, value and all, is the likely mistake.
		return "", errors.New("give the header's name alone, such as X-Account-Id")
	}
	return name, nil
}

// headerValue returns a function that reads a header. Two different values count
// as none, since the upstream might believe the other one.
func headerValue(name string) (func(*http.Request) string, error) {
	name, err := HeaderName(name)
	if err != nil {
		return nil, err
	}
	if name == "Host" { // net/http moves it out of the header
		return func(r *http.Request) string { return strings.ToLower(r.Host) }, nil
	}
	return func(r *http.Request) (value string) {
		for i, next := range r.Header[name] {
			if i > 0 && next != value {
				return ""
			}
			value = next
		}
		return value
	}, nil
}
