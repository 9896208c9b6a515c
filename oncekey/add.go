package oncekey

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"
)

const fileHeader = `# Keys of an Onceward store. The last is the newest. Without them, nobody can read the store
# or its backups: keep a copy in another place.
`

// AddToFile adds a new random key to a key file, and returns all of the file's keys, with the new
// one last. It is what "onceward keygen" does. A file that does not exist is created with mode
// 0600. One that has keys keeps its text, mode and owner, and one that has anything else is refused.
//
// The key is durable when AddToFile returns. A crash leaves the old file or the new one, and
// calls at the same time, from any processes, each add their key.
func AddToFile(path string) ([]Key, error) {
	keys, err := addToFile(path)
	if err != nil {
		return nil, fileError(path, err)
	}
	return keys, nil
}

func addToFile(path string) ([]Key, error) {
	if holdsKey.MatchString(path) {
		return nil, errKeyForPath
	}
	path, err := regularFile(path)
	if err != nil {
		return nil, err
	}
	unlock, err := lock(path + ".keygen-lock")
	if err != nil {
		return nil, fmt.Errorf("its folder must exist and be writable; of a systemd credential or a mounted secret, name the original: %w", err)
	}
	defer unlock()

	old, err := readFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	secret := newSecret()
	text := withLine(old.text, formatLine(secret)+" # made "+time.Now().UTC().Format(time.DateOnly))
	if len(text) > maxFileBytes {
		return nil, fmt.Errorf("it would have more than %d bytes; move the keys that are no longer needed to another file", maxFileBytes)
	}
	if err := replace(path, text, old); err != nil {
		return nil, err
	}
	return append(old.keys, keyOf(secret)), nil
}

// regularFile follows links, so that the file is replaced and not a link to it.
func regularFile(path string) (string, error) {
	if _, err := os.Lstat(path); errors.Is(err, fs.ErrNotExist) && path != "" {
		return path, nil
	}
	target, err := filepath.EvalSymlinks(path)
	if err != nil {
		return "", err
	}
	info, err := os.Stat(target)
	if err == nil && !info.Mode().IsRegular() {
		err = errors.New("it is not a regular file; name one")
	}
	return target, err
}

// withLine keeps to the line ends that the text has.
func withLine(text, line string) string {
	if text == "" {
		text = fileHeader
	}
	end := "\n"
	if strings.Contains(text, "\r\n") {
		end = "\r\n"
	}
	if !strings.HasSuffix(text, "\n") {
		text += end
	}
	return text + line + end
}

// replace needs the lock. Its draft has a fixed name, so that the next call removes one that a crash has left.
func replace(path, text string, old keyFile) (err error) {
	name := path + ".keygen-draft"
	_ = os.Remove(name) // if it stays, the next line fails
	draft, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	err = errors.Join(fill(draft, text, old), draft.Close())
	if err == nil {
		err = renameDurably(name, path)
	}
	if err != nil {
		_ = os.Remove(name)
	}
	return err
}

func fill(draft *os.File, text string, old keyFile) error {
	mode := fs.FileMode(0o600)
	if len(old.keys) > 0 {
		mode = old.info.Mode().Perm()
	}
	if err := setAccess(draft, mode, old.info); err != nil {
		return err
	}
	if _, err := draft.WriteString(text); err != nil {
		return err
	}
	return draft.Sync()
}
