package idsearch

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// FuzzExport looks for the answer that would repeat an effect: "absent", for an ID that is there.
func FuzzExport(f *testing.F) {
	const operation = "0b0e7a2c-52c5-4d0e-9a3b-6f1d2c3e4f50"
	f.Add("id,amount\r\n", operation, "10\r\n")
	f.Add(`{"note":"\u0041\n`, "order-1", `"}`)
	f.Add("\xff\xfei\x00d\x00", "ch_3N%41", "&amp;")
	f.Add("%PDF-", "00123", "")
	f.Fuzz(func(t *testing.T, before, id, after string) {
		if id == "" || len(id) > 255 {
			t.Skip("no operation has this ID")
		}
		s := New([]string{id, operation})
		if err := s.Read(strings.NewReader(before + "," + id + "," + after + " " + strings.ToUpper(operation))); err != nil {
			require.ErrorIs(t, err, ErrNotText)
			return
		}
		require.NotEqual(t, Absent, s.Result(id))
		require.NotEqual(t, Absent, s.Result(operation))
	})
}
