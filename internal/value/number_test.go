package value

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type priced struct {
	Price, Unset json.Number
	ByRate       map[json.Number]*json.Number
}

func TestANumberIsStoredAlikeByEveryBuild(t *testing.T) {
	survives(t, priced{Price: "9007199254740993.10", ByRate: map[json.Number]*json.Number{"1e2": new(json.Number("-0"))}},
		`{"Price":9007199254740993.10,"Unset":"","ByRate":{"1e2":-0}}`)
	survives(t, []json.Number{"12abc", " 1", "true"}, `["12abc"," 1","true"]`)
}

func TestANumberStoredByEitherGoReleaseIsRead(t *testing.T) {
	for stored, unset := range map[string]json.Number{
		`{"Price":"1.50","Unset":"","ByRate":{"2":"3"}}`: "",  // by Go 1.26
		`{"Price":1.50,"Unset":0,"ByRate":{"2":3}}`:      "0", // by Go 1.27
	} {
		got, err := Decode[priced]([]byte(stored))
		require.NoError(t, err, stored)
		assert.Equal(t, priced{"1.50", unset, map[json.Number]*json.Number{"2": new(json.Number("3"))}}, got)
	}
}
