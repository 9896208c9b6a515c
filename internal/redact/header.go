package redact

import (
	"slices"
	"strings"
)

// credentialEndings are how the names of headers that carry credentials end, with
// only their letters and digits. "token" alone is not one, because a page token or
// a client token is part of a result.
var credentialEndings = []string{
	"authorization", "authentication", "authenticationinfo", "cookie", "cookie2",
	"apikey", "accesskey", "authkey", "privatekey", "secretkey", "sessionkey", "subscriptionkey",
	"accesstoken", "apitoken", "authenticationtoken", "authtoken", "bearertoken", "csrftoken", "identitytoken", "idtoken",
	"jwttoken", "privatetoken", "refreshtoken", "securitytoken", "sessiontoken", "subjecttoken", "usertoken", "vaulttoken", "xsrftoken",
	"jwt", "password", "secret",
}

// credentialNames are too short to be matched as endings.
var credentialNames = []string{"auth", "token", "xauth", "xtoken"}

// CredentialHeader reports whether an HTTP header or trailer of this name carries a
// credential. Letter case and punctuation do not count.
func CredentialHeader(name string) bool {
	var space [64]byte
	plain := space[:0]
	for _, c := range []byte(name) {
		switch {
		case 'A' <= c && c <= 'Z':
			plain = append(plain, c-'A'+'a')
		case 'a' <= c && c <= 'z', '0' <= c && c <= '9':
			plain = append(plain, c)
		}
	}
	letters := string(plain)
	for _, ending := range credentialEndings {
		if strings.HasSuffix(letters, ending) {
			return true
		}
	}
	return slices.Contains(credentialNames, letters)
}
