package cli

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/human"
	"github.com/onceward/onceward/internal/proxy"
	"github.com/onceward/onceward/internal/uuid"
)

// FuzzTypedValues gives one text to the parser of each kind of flag and argument.
func FuzzTypedValues(f *testing.F) {
	for _, seed := range []string{
		"1d 12h", "3M", "99999d23h", "90m ago", "2026/3/31 14:00 UTC", "2026-03-31T14:00:00+02:00", "1.5 GiB", "512k", `a\x00\"b`,
		"\ufeffFailed 3\r\noutput", "retryable certain", " http://user:pw@[::1]:3000/a?b ", "Unknown",
		"0b0e7a2c-52c5-4d0e-9a3b-6f1d2c3e4f50", strings.Repeat("a1", 16), "1:" + strings.Repeat("0F", 32),
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		checkAmounts(t, text)
		checkNames(t, text)

		if verdict, err := parseVerdict([]byte(text)); err == nil {
			require.Contains(t, strings.ToLower(text), verdict.State.String(), "a verdict that was not spelt out")
			printed := transcriptOf(&onceward.Record{State: verdict.State, Response: verdict.Response})
			require.Equal(t, verdict.State == onceward.StateFailed, printed.status != 0)
		}
		if u, err := proxy.ParseUpstream(text); err == nil {
			require.NotEmpty(t, u.Hostname())
			require.Nil(t, u.User)
		}
	})
}

func checkAmounts(t *testing.T, text string) {
	var span, again time.Duration
	if flag := (spanFlag{to: &span}); flag.Set(text) == nil {
		require.Positive(t, span)
		require.NoError(t, spanFlag{to: &again}.Set(flag.String()))
		require.Equal(t, span, again)
	}
	var size int64
	if (bytesFlag{&size}).Set(text) == nil {
		require.Positive(t, size)
	}
	now := time.Date(2030, time.June, 1, 12, 0, 0, 0, time.FixedZone("", 3600))
	if moment, err := human.ParseTime(text, now); err == nil {
		require.False(t, moment.IsZero(), "that stands for no bound")
	}
}

func checkNames(t *testing.T, text string) {
	_, _ = unescape(text) // it must not panic
	plain, err := unescape(human.Escape(text))
	require.NoError(t, err)
	require.Equal(t, text, plain)
	require.True(t, human.Printable(shellWord(text)))

	if id, ok := uuid.Parse(text); ok {
		require.Equal(t, text, id.String())
	}
	if id, ok := driver.ParseAuditID(text); ok {
		require.Equal(t, strings.ToLower(text), id.String())
	}
	var fingerprint onceward.Fingerprint
	if fingerprint.UnmarshalText([]byte(text)) == nil {
		written, err := fingerprint.MarshalText()
		require.NoError(t, err)
		require.Equal(t, strings.ToLower(text), string(written))
	}
	var state onceward.State
	if state.UnmarshalText([]byte(text)) == nil && state != 0 {
		require.Contains(t, strings.ToLower(text), state.String())
	}
}
