package boltfile

import "os"

const smallGrowth = 4 * PageSize

var zeros [64 * PageSize]byte

// pave writes zeros just past the pages in use. A flush that first fills a hole or an
// allocated block must write the file system's own records too. This way one flush
// does that for many commits. The next commit reports a disk that refuses.
func (v *volume) pave(used int64) {
	if v.paved-used >= smallGrowth {
		return
	}
	info, err := v.handle.Stat()
	if err != nil {
		return
	}
	from := max(used, v.paved)
	if n := min(info.Size()-from, int64(len(zeros))); n > 0 {
		_, _ = v.handle.WriteAt(zeros[:n], from)
		v.paved = from + n
	}
}

// writeZeros allocates blocks where the file system has no call for that.
func writeZeros(file *os.File, from, length int64) error {
	for end := from + length; from < end; from += int64(len(zeros)) {
		if _, err := file.WriteAt(zeros[:min(int64(len(zeros)), end-from)], from); err != nil {
			return err
		}
	}
	return nil
}
