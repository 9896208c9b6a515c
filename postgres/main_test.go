package postgres_test

import (
	"flag"
	"os"
	"testing"

	"github.com/onceward/onceward/cli"
	"github.com/onceward/onceward/internal/testing/pgtest"
)

// These make the test binary stand in for the onceward command, or for the example.
const (
	asCommand = "ONCEWARD_TEST_AS_COMMAND"
	asExample = "ONCEWARD_TEST_AS_EXAMPLE"
)

func TestMain(m *testing.M) {
	if os.Getenv(asExample) != "" {
		ExampleOpen()
		return
	}
	if os.Getenv(asCommand) != "" {
		os.Exit(cli.Execute(cli.New(cli.Options{})))
	}
	_ = flag.Set("test.parallel", "8") // most of these tests wait for a server or a lease; -parallel overrides it
	m.Run()
	pgtest.CloseShared()
}

// skipIfShort is for a test that runs commands one after another, or in other processes. The
// race detector, which is run with -short, learns nothing from it.
func skipIfShort(t *testing.T) {
	if testing.Short() {
		t.Skip("it runs without -short")
	}
}
