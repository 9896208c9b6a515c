package boltfile

const smallGrowth = 4 * PageSize

var zeros [64 * PageSize]byte

// pave writes zeros just past the pages in use. bbolt grows the file by holes, and a
// flush that fills one must write the file system's own records too. This way one flush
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
