// Command bench runs one idempotency protocol on Onceward and on its peers, and compares them.
// docs/performance.md describes the method.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"
)

func main() {
	var err error
	if os.Getenv(workerVariable) != "" {
		err = serve(os.Stdin, os.Stdout)
	} else {
		ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
		err = command(ctx, os.Args[1:], os.Stdout, os.Stderr)
		stop()
	}
	if err != nil && !errors.Is(err, flag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func command(ctx context.Context, args []string, stdout, stderr io.Writer) error {
	cfg, err := parseFlags(args, stderr)
	if err != nil {
		return err
	}
	if err := checkPlatform(); err != nil {
		return err
	}
	volatile, err := inMemory(cfg.dir)
	if err != nil {
		return fmt.Errorf("-dir %s: %w", cfg.dir, err)
	}
	if volatile {
		return fmt.Errorf("%s is in memory, where a flush costs nothing: give -dir a folder on a disk", cfg.dir)
	}
	if cfg.docs != "" {
		// A page that cannot take the results is better found before the run than after it.
		if _, _, err := readPages(cfg.docs); err != nil {
			return err
		}
	}
	if cfg.profiles != "" {
		if err := os.MkdirAll(cfg.profiles, 0o755); err != nil {
			return err
		}
	}
	r, runErr := run(ctx, cfg, stderr)
	_, err = fmt.Fprint(stdout, r.tables(), "\n## Summary\n", r.overview(), r.judgement())
	if err := errors.Join(runErr, err); err != nil || cfg.docs == "" {
		return err
	}
	return r.writeDocs()
}
