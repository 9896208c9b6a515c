package oncekey

// This file reads key files. A key is one line: "onceward-key-", the ID, "-" and the secret, both
// in hexadecimal. The ID is derived from the secret, so it also serves as a checksum.
// No error quotes the file, since any part of it may be a secret.

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"unicode/utf16"
)

const (
	linePrefix = "onceward-key-"
	// maxFileBytes has room for some 8,000 keys.
	maxFileBytes = 1 << 20
)

// File returns a source that reads a key file each time it is asked. The last key in the file is
// the newest. Blank lines, comments that start with "#", case, CRLF and a byte order mark do not count.
//
// The file is only read, and may have any mode, so a systemd credential or a mounted secret
// works as it is. A pipe is read once.
func File(path string) Source { return &fileSource{path: path} }

type fileSource struct {
	path string

	mu sync.Mutex
	// piped is what a file gave that cannot be read again.
	piped []Key
}

func (f *fileSource) Keys(context.Context) ([]Key, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.piped != nil {
		return slices.Clone(f.piped), nil
	}
	file, err := readFile(f.path)
	if err == nil && len(file.keys) == 0 {
		err = errors.New("it has no key; put back the file that the store was encrypted with or, for a new one, run 'onceward keygen'")
	}
	if err != nil {
		return nil, fileError(f.path, err)
	}
	if !file.info.Mode().IsRegular() {
		f.piped = slices.Clone(file.keys)
	}
	return file.keys, nil
}

var errKeyForPath = errors.New("a key was given in place of the key file's path; save it in a file, and name that")

var holdsKey = regexp.MustCompile(`(?i)` + linePrefix + `[0-9a-f]{16}-[0-9a-f]{16}`)

// fileError does not match [os.ErrNotExist], with which a store says that its own file is missing.
func fileError(path string, err error) error {
	if holdsKey.MatchString(path) {
		return errKeyForPath
	}
	if pathErr, ok := errors.AsType[*os.PathError](err); ok && pathErr.Path == path {
		err = pathErr.Err
	}
	return fmt.Errorf("the key file %q: %s", path, err.Error())
}

// A keyFile is a file as it was read.
type keyFile struct {
	info os.FileInfo
	text string // in UTF-8, with no byte order mark
	keys []Key
}

func readFile(path string) (keyFile, error) {
	handle, err := os.Open(path)
	if err != nil {
		return keyFile{}, err
	}
	defer handle.Close()
	info, err := handle.Stat()
	if err != nil {
		return keyFile{}, err
	}
	data, err := io.ReadAll(io.LimitReader(handle, maxFileBytes+1))
	if err != nil {
		return keyFile{}, err
	}
	if len(data) > maxFileBytes {
		return keyFile{}, fmt.Errorf("it has more than %d bytes, which no key file has; check the path", maxFileBytes)
	}
	text := decodeText(data)
	keys, err := parse(text)
	return keyFile{info: info, text: text, keys: keys}, err
}

// decodeText also reads UTF-16 that has a byte order mark, as Windows PowerShell writes it.
func decodeText(data []byte) string {
	var order binary.ByteOrder
	switch {
	case bytes.HasPrefix(data, []byte{0xff, 0xfe}):
		order = binary.LittleEndian
	case bytes.HasPrefix(data, []byte{0xfe, 0xff}):
		order = binary.BigEndian
	}
	text := string(data)
	if order != nil && len(data)%2 == 0 {
		units := make([]uint16, len(data)/2)
		for i := range units {
			units[i] = order.Uint16(data[2*i:])
		}
		text = string(utf16.Decode(units))
	}
	// Files that were joined have a mark at the start of each.
	return strings.ReplaceAll(text, "\ufeff", "")
}

var lineEnds = strings.NewReplacer("\r\n", "\n", "\r", "\n")

// parse counts a key that is repeated where it first stands, so that joining an old file to a
// new one does not make an old key the newest.
func parse(text string) ([]Key, error) {
	var keys []Key
	seen := map[string]bool{}
	for i, line := range strings.Split(lineEnds.Replace(text), "\n") {
		line, _, _ = strings.Cut(line, "#")
		line = strings.TrimSpace(line)
		if line == "" {
			continue
		}
		key, err := parseLine(strings.ToLower(line))
		if err != nil {
			return nil, fmt.Errorf("line %d %w", i+1, err)
		}
		if !seen[key.id] {
			seen[key.id] = true
			keys = append(keys, key)
		}
	}
	return keys, nil
}

func parseLine(line string) (Key, error) {
	rest, ok := strings.CutPrefix(line, linePrefix)
	if !ok {
		return Key{}, fmt.Errorf("is neither a key, which starts with %q, nor a comment, which starts with \"#\"; 'onceward keygen' makes key files", linePrefix)
	}
	id, digits, _ := strings.Cut(rest, "-")
	secret, err := hex.DecodeString(digits)
	if err != nil || len(id) != 2*idSize || len(secret) != SecretSize {
		return Key{}, fmt.Errorf("has a key that is cut short or mistyped: after %q come %d hexadecimal digits, \"-\" and %d more; copy it again",
			linePrefix, 2*idSize, 2*SecretSize)
	}
	key := keyOf(secret)
	if key.id != id {
		return Key{}, errors.New("has a key that is mistyped: its two parts do not belong together; copy it again")
	}
	return key, nil
}

func formatLine(secret []byte) string {
	return linePrefix + keyOf(secret).id + "-" + hex.EncodeToString(secret)
}
