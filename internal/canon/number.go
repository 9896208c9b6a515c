package canon

import (
	"bytes"
	"strconv"
)

// appendNumber appends the canonical form of a valid JSON number: '0' for zero
// of either sign, and otherwise
//
//	('+' | '-') digits ['e' exponent] ';'
//
// where digits is an integer that neither begins nor ends with 0, and the
// exponent, in decimal, is left out if it is 0.
func appendNumber(dst, raw []byte) []byte {
	sign := byte('+')
	if raw[0] == '-' {
		sign, raw = '-', raw[1:]
	}
	start := len(dst)
	dst = append(dst, sign)
	var (
		exponent []byte
		shift    int64
		fraction bool
	)
	for i, c := range raw {
		if c == 'e' || c == 'E' {
			exponent = raw[i+1:]
			break
		}
		if c == '.' {
			fraction = true
			continue
		}
		if fraction {
			shift--
		}
		if c != '0' || len(dst) > start+1 {
			dst = append(dst, c)
		}
	}
	if len(dst) == start+1 {
		return append(dst[:start], '0')
	}
	for dst[len(dst)-1] == '0' {
		dst = dst[:len(dst)-1]
		shift++
	}
	if shift != 0 || exponent != nil {
		dst = appendExponent(dst, exponent, shift)
	}
	return append(dst, ';')
}

// appendExponent appends the sum of a written exponent and shift. It adds in
// decimal, because math/big takes more than linear time to parse a long one.
func appendExponent(dst, written []byte, shift int64) []byte {
	negative := len(written) > 0 && written[0] == '-'
	digits := bytes.TrimLeft(written, "+-0")
	if len(digits) <= 18 {
		var n int64
		for _, c := range digits {
			n = n*10 + int64(c-'0')
		}
		if negative {
			n = -n
		}
		if n+shift == 0 {
			return dst
		}
		return strconv.AppendInt(append(dst, 'e'), n+shift, 10)
	}

	// The shift is bounded by the input's length, far below 10^18, so the sign
	// stays and the sum is at most one digit longer.
	dst = append(dst, 'e')
	if negative {
		dst, shift = append(dst, '-'), -shift
	}
	start := len(dst)
	dst = append(append(dst, '0'), digits...)
	for i, carry := len(dst)-1, shift; carry != 0; i-- {
		carry += int64(dst[i] - '0')
		digit := (carry%10 + 10) % 10
		dst[i], carry = '0'+byte(digit), (carry-digit)/10
	}
	return append(dst[:start], bytes.TrimLeft(dst[start:], "0")...)
}
