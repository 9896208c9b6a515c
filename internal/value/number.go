package value

import (
	stdjson "encoding/json"
	"errors"
	"strings"

	"github.com/go-json-experiment/json/jsontext"
)

// A json.Number has JSON methods only where encoding/json is built on version 2, as
// in Go 1.27. Elsewhere the decoder takes it for a plain string. So that every build
// reads what any other wrote, this package encodes and decodes it without them.

// number writes the text of a json.Number. One that is no number, such as the zero
// value, is stored as a string, which keeps it as it is.
func (e *encoder) number(text string) error {
	value := jsontext.Value(text)
	isNumber := value.Kind() == '0' && value.IsValid()
	switch {
	case e.use == oneWay && !isNumber:
		return errors.New("the json.Number is not a number")
	case e.use == oneWay, isNumber && strings.TrimSpace(text) == text:
		return e.raw(value)
	}
	return e.text(text)
}

func decodeNumber(dec *jsontext.Decoder, n *stdjson.Number) error {
	token, err := dec.ReadToken()
	if err != nil {
		return err
	}
	switch token.Kind() {
	case '0', '"':
		*n = stdjson.Number(token.String())
	case 'n':
		*n = ""
	default:
		return errors.New("it is not a number")
	}
	return nil
}
