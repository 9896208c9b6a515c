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
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

const (
	maxSize     = 100_000_000
	maxCallers  = 1024
	minDuration = 20 * time.Millisecond
)

type config struct {
	stores         []contender
	sizes, callers []int // ascending
	rounds         int
	duration       time.Duration
	dir, docs      string
}

func (c config) largestSize() int   { return c.sizes[len(c.sizes)-1] }
func (c config) mostCallers() int   { return c.callers[len(c.callers)-1] }
func (c config) firstReadRuns() int { return c.rounds * len(c.callers) }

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
		if _, _, err := readPage(cfg.docs); err != nil {
			return err
		}
	}
	r, err := run(ctx, cfg, stderr)
	if err != nil {
		return err
	}
	report := r.markdown()
	if _, err := io.WriteString(stdout, report); err != nil || cfg.docs == "" {
		return err
	}
	return writeDocs(cfg.docs, report, r.chart())
}

func parseFlags(args []string, stderr io.Writer) (cfg config, err error) {
	flags := flag.NewFlagSet("bench", flag.ContinueOnError)
	flags.SetOutput(stderr)
	stores := flags.String("stores", contenderNames(), "the stores to measure")
	sizes := flags.String("sizes", "100000,1000000", "how many records to preload")
	callers := flags.String("callers", "1,8,64", "how many callers work at once")
	flags.IntVar(&cfg.rounds, "rounds", 3, "how many runs stand behind each figure")
	flags.DurationVar(&cfg.duration, "duration", 4*time.Second, "how long a run of writes lasts; one of reads lasts an eighth")
	flags.StringVar(&cfg.dir, "dir", os.TempDir(), "a folder on the disk to measure")
	flags.StringVar(&cfg.docs, "docs", "", "the folder whose "+pageName+" and "+chartName+" take the results")
	if err := flags.Parse(args); err != nil {
		return cfg, err
	}
	if flags.NArg() > 0 {
		return cfg, fmt.Errorf("unexpected argument %q: lists are separated by commas", flags.Arg(0))
	}
	chosen := map[string]bool{}
	for name := range strings.SplitSeq(*stores, ",") {
		c, err := findContender(strings.ToLower(strings.TrimSpace(name)))
		if err != nil {
			return cfg, err
		}
		chosen[c.name] = true
	}
	cfg.stores = slices.DeleteFunc(slices.Clone(contenders), func(c contender) bool { return !chosen[c.name] })
	if cfg.rounds < 1 || cfg.duration < minDuration {
		return cfg, fmt.Errorf("-rounds must be at least 1, and -duration at least %s", minDuration)
	}
	if cfg.callers, err = parseCounts("-callers", *callers, 1, maxCallers); err != nil {
		return cfg, err
	}
	// Each run of first reads needs records of its own.
	if cfg.sizes, err = parseCounts("-sizes", *sizes, 2*cfg.firstReadRuns(), maxSize); err != nil {
		return cfg, err
	}
	cfg.dir, err = filepath.Abs(cfg.dir)
	return cfg, err
}

func parseCounts(name, list string, least, most int) (counts []int, err error) {
	for text := range strings.SplitSeq(list, ",") {
		n, err := strconv.Atoi(strings.TrimSpace(text))
		if err != nil || n < least || n > most {
			return nil, fmt.Errorf("%s: %q is not a whole number from %d to %d", name, text, least, most)
		}
		counts = append(counts, n)
	}
	slices.Sort(counts)
	return slices.Compact(counts), nil
}

func findContender(name string) (contender, error) {
	for _, c := range contenders {
		if c.name == name {
			return c, nil
		}
	}
	return contender{}, fmt.Errorf("unknown store %q: choose from %s", name, contenderNames())
}

func contenderNames() string {
	var names []string
	for _, c := range contenders {
		names = append(names, c.name)
	}
	return strings.Join(names, ",")
}
