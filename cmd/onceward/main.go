// Command onceward inspects and repairs an idempotency store, live or offline.
package main

import (
	"os"

	"github.com/onceward/onceward/cli"
)

func main() {
	os.Exit(cli.Execute(cli.New(cli.Options{})))
}
