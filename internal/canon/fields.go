package canon

import (
	"bytes"
	"cmp"
	"slices"
	"strings"
)

// sumFields returns the digests of prefix followed by the fields of a form.
//
// Format 1 ordered fields by name. But Rack and PHP build nested values from names
// with brackets, and fields that write to one value do so in the order of the form:
// "i[][qty]" joins the item that the last "i[][sku]" began, "a[]" takes the index
// after "a[0]", and "a" replaces "a[b]". So such fields make a group that keeps its
// order, and the groups are sorted. If no group has two names, the order is that of
// format 1, and so is the digest.
func sumFields(byName, byGroup Kind, prefix, buf []byte, fields []entry) Digests {
	former := Sum(byName, prefix, appendSorted(make([]byte, 0, 512), buf, fields))
	if !sortByGroup(buf, fields) {
		return Digests{Current: former, Former: former}
	}
	return Digests{Current: Sum(byGroup, prefix, appendEntries(nil, buf, fields)), Former: former}
}

// sortByGroup sorts fields by group, and reports true, if some group has two names.
// A group is a path, with all the paths that lie below it.
func sortByGroup(buf []byte, fields []entry) bool {
	nameOf := func(e entry) []byte { return buf[e.name:e.value] }
	if !slices.ContainsFunc(fields, func(e entry) bool { return bytes.ContainsAny(nameOf(e), "[]. ") }) {
		return false
	}
	type member struct {
		entry
		path  string
		group int // the index of the group's first member
	}
	members := make([]member, len(fields))
	for i, e := range fields {
		members[i] = member{entry: e, path: fieldPath(string(nameOf(e)))}
	}
	// This puts each path just before those below it.
	slices.SortFunc(members, func(a, b member) int { return strings.Compare(a.path, b.path) })
	first, mixed := 0, false
	for i, m := range members {
		if !strings.HasPrefix(m.path, members[first].path) {
			first = i
		}
		members[i].group = first
		mixed = mixed || !bytes.Equal(nameOf(m.entry), nameOf(members[first].entry))
	}
	if !mixed {
		return false
	}
	slices.SortFunc(members, func(a, b member) int { return cmp.Or(a.group-b.group, a.start-b.start) })
	for i, m := range members {
		fields[i] = m.entry
	}
	return true
}

// phpName rewrites a variable's name as PHP does, to which "a.b" and "a_b" are one.
var phpName = strings.NewReplacer(".", "_", " ", "_")

// fieldPath returns the keys that lead to the value which a field writes, each
// followed by "[". It stops at a list, and at anything that parsers may disagree on:
// both "a[b][][c]" and "a[b]c" give "a[b[".
func fieldPath(name string) string {
	// With a bracket that never closes, PHP reads "a[b" as "a_b", and Rack 2 as "a[b]".
	// The empty path lies above all others, so the whole form keeps its order.
	if _, after, opened := strings.Cut(name, "["); opened && !strings.Contains(after, "]") {
		return ""
	}
	// PHP skips leading spaces, and Rack before version 3 leading brackets.
	name = strings.TrimLeft(name, " []")
	rootEnd := strings.IndexAny(name, "[]")
	if rootEnd < 0 {
		rootEnd = len(name)
	}
	var path strings.Builder
	path.Grow(len(name) + 1)
	path.WriteString(phpName.Replace(name[:rootEnd]))
	path.WriteByte('[')
	for rest := name[rootEnd:]; strings.HasPrefix(rest, "["); {
		key, after, closed := strings.Cut(rest[1:], "]")
		if !closed || strings.Trim(key, " \t\r\n\v\f") == "" || strings.Contains(key, "[") {
			break
		}
		path.WriteString(key)
		path.WriteByte('[')
		rest = after
	}
	return path.String()
}
