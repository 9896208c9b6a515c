// Package idsearch looks for operation IDs in an export of unknown layout, such as a
// provider's list of charges.
//
// A wrong "absent" repeats an effect, and a wrong "found" loses one. So an ID is absent
// only if its letters and digits are nowhere in the export, whatever stands between them,
// and it is found only if it stands there whole. Anything in between is unclear.
package idsearch

import (
	"bytes"
	"strings"
)

// Result is what the exports say of one ID. Later values are stronger evidence.
type Result uint8

const (
	// Absent means that no trace of the ID was seen.
	Absent Result = iota
	// Unclear means that something like the ID was seen, or that it is of a sort that
	// saving a file can change beyond recognition.
	Unclear
	// Found means that the ID was seen.
	Found
)

const (
	uuidDigits, uuidBytes = 32, 36
	// A number with fewer digits could be an amount, and a spreadsheet rounds one with more.
	minNumberDigits, maxNumberDigits = 8, 11
)

// Search looks for a set of IDs. It reads each export once, in memory that depends on the
// IDs alone.
type Search struct {
	results map[string]Result // by ID, in lower case
	// uuids and others give the IDs that have a skeleton: their ASCII letters and digits.
	uuids, others map[string][]string
	// lengths[n] is set if a skeleton in others has n bytes.
	lengths []bool
	// child is the first child ID that was seen and not sought.
	child string
}

// New returns a search for ids. Letter case is ignored.
func New(ids []string) *Search {
	s := &Search{results: make(map[string]Result, len(ids)), uuids: map[string][]string{}, others: map[string][]string{}}
	for _, id := range ids {
		id = Fold(id)
		if _, repeated := s.results[id]; repeated {
			continue
		}
		s.results[id] = Absent
		key := skeleton(id)
		if len(key) == uuidDigits && strings.Trim(key, "0123456789abcdef") == "" {
			s.uuids[key] = append(s.uuids[key], id)
			continue
		}
		s.others[key] = append(s.others[key], id)
		for len(s.lengths) <= len(key) {
			s.lengths = append(s.lengths, false)
		}
		s.lengths[len(key)] = true
	}
	return s
}

// Result says what the exports read so far hold of one of the IDs given to [New].
func (s *Search) Result(id string) Result {
	id = Fold(id)
	result := s.results[id]
	number := strings.Trim(id, "0123456789") == ""
	switch {
	case result == Found && number && len(id) < minNumberDigits:
		return Unclear
	case result != Absent:
		return result
	case skeleton(id) == "", number && (len(id) > maxNumberDigits || id[0] == '0'):
		return Unclear
	case strings.ContainsFunc(id, func(r rune) bool { return r < ' ' || r > '~' }):
		return Unclear // another encoding spells it in other bytes
	}
	return Absent
}

// ChildID returns an ID from the exports that was not sought and has the form of one that
// ChildID derives, or "" if there is none.
func (s *Search) ChildID() string { return s.child }

// Fold returns the form in which two IDs are the same to a search.
func Fold(id string) string { return string(lowerASCII([]byte(id))) }

// lowerASCII works in place, and leaves bytes that are not UTF-8 as they are.
func lowerASCII(text []byte) []byte {
	for i, c := range text {
		if 'A' <= c && c <= 'Z' {
			text[i] = c - 'A' + 'a'
		}
	}
	return text
}

func isDigit(c byte) bool        { return '0' <= c && c <= '9' }
func isHex(c byte) bool          { return isDigit(c) || 'a' <= c && c <= 'f' }
func isAlphanumeric(c byte) bool { return isDigit(c) || 'a' <= c && c <= 'z' }

func skeleton(id string) string {
	var kept []byte
	for _, c := range []byte(id) {
		if isAlphanumeric(c) {
			kept = append(kept, c)
		}
	}
	return string(kept)
}

// matcher searches one window of an export after another, and reuses its buffers.
type matcher struct {
	*Search
	// strongest is the most that a match of an ID other than a UUID may count for.
	strongest Result

	// letters is the skeleton of the window so far.
	letters []byte
	// tokens are its runs of letters and its runs of digits.
	tokens []token
}

// token is where a run starts, in the skeleton and in the window.
type token struct{ inSkeleton, inWindow int }

// search takes a window in lower case.
func (m *matcher) search(window []byte) {
	m.searchUUIDs(window)
	if len(m.others) > 0 {
		m.searchOthers(window)
	}
}

// searchUUIDs takes any 32 hex digits in a row, whatever punctuation is among or around
// them. That many do not match by chance.
func (m *matcher) searchUUIDs(window []byte) {
	m.letters = m.letters[:0]
	for i, c := range window {
		if !isHex(c) {
			if isAlphanumeric(c) {
				m.letters = m.letters[:0]
			}
			continue
		}
		m.letters = append(m.letters, c)
		if len(m.letters) < uuidDigits {
			continue
		}
		sought := m.uuids[string(m.letters[len(m.letters)-uuidDigits:])]
		for _, id := range sought {
			m.results[id] = Found
		}
		if text := window[max(i+1-uuidBytes, 0) : i+1]; sought == nil && m.child == "" && isChildID(text) {
			m.child = string(text)
		}
	}
}

// isChildID reports whether text, which ends in hex digits, is a UUID of version 8.
func isChildID(text []byte) bool {
	return len(text) == uuidBytes && text[8] == '-' && text[13] == '-' && text[18] == '-' && text[23] == '-' && text[14] == '8'
}

// searchOthers compares whole tokens, so that order-1 is not seen in order-10. It passes
// over the window's first and last token, which may be cut: another window has them whole.
func (m *matcher) searchOthers(window []byte) {
	m.letters, m.tokens = m.letters[:0], m.tokens[:0]
	for i := 1; i < len(window); i++ {
		c := window[i]
		if !isAlphanumeric(c) {
			continue
		}
		if !sameToken(window[i-1], c) {
			m.tokens = append(m.tokens, token{len(m.letters), i})
		}
		m.letters = append(m.letters, c)
		if i+1 < len(window) && !sameToken(c, window[i+1]) {
			m.matchEnding(window)
		}
	}
}

func sameToken(a, b byte) bool {
	return isAlphanumeric(a) && isAlphanumeric(b) && isDigit(a) == isDigit(b)
}

// matchEnding looks for the IDs that end with the latest token.
func (m *matcher) matchEnding(window []byte) {
	for i := len(m.tokens) - 1; i >= 0; i-- {
		key := m.letters[m.tokens[i].inSkeleton:]
		if len(key) >= len(m.lengths) {
			return
		}
		if !m.lengths[len(key)] {
			continue
		}
		for _, id := range m.others[string(key)] {
			result := Unclear
			if standsAlone(id, window, m.tokens[i].inWindow) {
				result = m.strongest
			}
			m.results[id] = max(m.results[id], result)
		}
	}
}

// standsAlone reports whether the window has exactly id, with its first letter or digit
// at first, and not as a part of a longer name.
func standsAlone(id string, window []byte, first int) bool {
	start := first - strings.IndexByte(id, skeleton(id)[0])
	end := start + len(id)
	if start < 2 || end+2 > len(window) || !bytes.Equal(window[start:end], []byte(id)) {
		return false
	}
	return !continuesName(window[start-1], window[start-2]) && !continuesName(window[end], window[end+1])
}

// continuesName reports whether the two bytes beside an ID, the nearer first, make it a
// part of a longer name, as in order-1a and order-1-refund.
func continuesName(near, far byte) bool {
	return isAlphanumeric(near) || strings.IndexByte("-_./", near) >= 0 && isAlphanumeric(far)
}
