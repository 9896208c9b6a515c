package oncehttp

import (
	"regexp"
	"strings"
)

var (
	anyUUID = regexp.MustCompile(`(?i)[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}`)
	// nameBasedUUID matches versions 3 and 5, which two callers get from the same name.
	nameBasedUUID = regexp.MustCompile(`(?i)^.{14}[35].{4}[89ab]`)
	// keyToken matches a stretch of a key that is long enough to be unguessable.
	keyToken = regexp.MustCompile(`[A-Za-z0-9]{16,}`)
	// encodedBytes matches a token that is 128 bits or more in hexadecimal, or in
	// Base32 as crypto/rand.Text writes it.
	encodedBytes = regexp.MustCompile(`^((?i:[0-9a-f]{32,})|[A-Z2-7]{26})$`)
)

// isRandom reports whether two callers could not have chosen key each by themselves.
func isRandom(key string) bool {
	if id := anyUUID.FindString(key); id != "" {
		return !nameBasedUUID.MatchString(id)
	}
	for _, token := range keyToken.FindAllString(key, -1) {
		if encodedBytes.MatchString(token) || changesClassOften(token) || lacksVowels(token) {
			return true
		}
	}
	// Base64 and Nano IDs have punctuation among their random characters.
	return len(key) >= 20 && key != strings.ToLower(key) && key != strings.ToUpper(key) && changesClassOften(key)
}

// changesClassOften reports whether text moves between digits, small letters and
// capitals at one character in five, which words and dates do not. The step from a
// capital to a small letter does not count.
func changesClassOften(text string) bool {
	const digit, small, capital = 1, 2, 3
	changes, previous := 0, 0
	for _, c := range text {
		class := 0
		switch {
		case '0' <= c && c <= '9':
			class = digit
		case 'a' <= c && c <= 'z':
			class = small
		case 'A' <= c && c <= 'Z':
			class = capital
		}
		if class != 0 && previous != 0 && class != previous && (previous != capital || class != small) {
			changes++
		}
		previous = class
	}
	return changes >= 4 && 5*changes >= len(text)
}

// lacksVowels reports whether a long token has too few vowels to be words. Base32
// has so few digits that it may not change class often.
func lacksVowels(token string) bool {
	letters, vowels := 0, 0
	for _, c := range strings.ToLower(token) {
		if 'a' <= c && c <= 'z' {
			letters++
		}
		if strings.ContainsRune("aeiou", c) {
			vowels++
		}
	}
	return letters >= 16 && 10*vowels < 3*letters
}
