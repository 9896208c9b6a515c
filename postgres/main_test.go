package postgres_test

import (
	"os"
	"testing"

	"github.com/onceward/onceward/cli"
	"github.com/onceward/onceward/internal/pgtest"
)

// asCommand makes the test binary stand in for the onceward command.
const asCommand = "ONCEWARD_TEST_AS_COMMAND"

func TestMain(m *testing.M) {
	if os.Getenv(asCommand) != "" {
		os.Exit(cli.Execute(cli.New(cli.Options{})))
	}
	m.Run()
	pgtest.CloseShared()
}
