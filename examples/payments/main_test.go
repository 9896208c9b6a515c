package main

import (
	"os"
	"os/exec"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The test binary stands in for the program, in the tour and in its children.
const asProgram = "PAYMENTS_TEST_RUN_MAIN"

func TestMain(m *testing.M) {
	if os.Getenv(asProgram) != "" {
		main()
		return
	}
	m.Run()
}

func TestTourChargesEachOrderOnce(t *testing.T) {
	self, err := os.Executable()
	require.NoError(t, err)
	temp := t.TempDir()
	tour := exec.CommandContext(t.Context(), self)
	tour.Env = append(os.Environ(), asProgram+"=1", "TMPDIR="+temp)
	output, err := tour.CombinedOutput()
	require.NoError(t, err, string(output))

	events := regexp.MustCompile(`kill -9 \d+|balance: \d+|<- no answer|<- 4\d\d \w+|<- .*\}`).FindAllString(string(output), -1)
	for i, event := range events {
		events[i] = regexp.MustCompile(`-9 \d+`).ReplaceAllString(event, "-9")
	}
	assert.Equal(t, []string{
		`<- 201 Created  {"id":"pay_1","amount":100}`, "balance: 900",
		`<- 201 Created (replayed)  {"id":"pay_1","amount":100}`, "balance: 900",
		"<- 422 request_mismatch", "balance: 900",
		`<- 1 x 201 Created  {"id":"pay_2","amount":50}`, `<- 49 x 201 Created (replayed)  {"id":"pay_2","amount":50}`, "balance: 850",
		"kill -9", `<- 201 Created (replayed)  {"id":"pay_1","amount":100}`, "balance: 850",
		"kill -9", "kill -9", "<- no answer", "<- 409 outcome_unknown", "balance: 825",
		"kill -9", `<- 201 Created (replayed)  {"id":"pay_3","amount":25}`, "balance: 825",
	}, events)

	left, err := os.ReadDir(temp)
	require.NoError(t, err)
	assert.Empty(t, left)
}
