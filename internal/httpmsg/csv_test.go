package httpmsg

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestCSVShowsACutOnlyWhereItIsNoLongerValid(t *testing.T) {
	for text, early := range map[string]bool{
		"id,name,sum\n1,Zoe":              true,
		"id;name;sum\r\n1;2,5":            true,
		"\nid\tname\n1":                   true,
		"id,name\n1,\"Zoe\nand ":          true,
		"id,name\n1,\"the \"\"Zoe\"\"":    true,
		"id,name,sum\n1,\"a,b\"":          true,
		"":                                false,
		"id,name":                         false,
		"id,name\n1,Zoe":                  false,
		"id,name\r\n1,Zoe\r\n\r\n":        false,
		"id,name\n1,\"the \"\"Zoe\"\"\"":  false,
		"id,name\n1,a 5\" nail\n":         false,
		"id,name\n1,Zoe\na short total\n": false,
	} {
		assert.Equal(t, early, CSVEndsEarly(strings.NewReader(text)), "%q", text)
	}
}
