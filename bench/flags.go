package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

const (
	minRecords  = 4 * manyCallers
	maxRecords  = 100_000_000
	minDuration = 100 * time.Millisecond
	maxDuration = 24 * time.Hour / 10 // so that a store's cases end within the retention of its lasting records
)

type config struct {
	stores                []contender
	cases                 []benchCase
	records, largeRecords int
	rate                  int
	duration              time.Duration
	dir, docs, profiles   string
}

func parseFlags(args []string, stderr io.Writer) (cfg config, err error) {
	flags := flag.NewFlagSet("bench", flag.ContinueOnError)
	flags.SetOutput(stderr)
	storeList := flags.String("stores", "", "the stores to measure, or all: "+names(contenders, contenderName))
	caseList := flags.String("cases", "", "the cases to run, or all: "+names(cases, caseName))
	quick := flags.Bool("quick", false, "a five-minute pass: shorter cases, only the stores that the goals name, and no large store")
	flags.IntVar(&cfg.records, "records", 1_000_000, "how many live records a store holds")
	flags.IntVar(&cfg.largeRecords, "large", 10_000_000, "how many the large store holds")
	flags.IntVar(&cfg.rate, "rate", 0, "pairs a second to offer in the paced cases (default half of Redis's top rate)")
	flags.DurationVar(&cfg.duration, "duration", 0, "how long the main case is measured; the others take a share of it (default 30s, or 12s with -quick)")
	flags.StringVar(&cfg.dir, "dir", os.TempDir(), "a folder on the disk to measure")
	flags.StringVar(&cfg.docs, "docs", "", "the repository's docs folder, to rewrite the figures in "+readmePath+", "+pagePath+" and "+tablesPath+"; it adds every form of Onceward to the default stores")
	flags.StringVar(&cfg.profiles, "cpuprofile", "", "a folder for a CPU profile of the measured part of each of Onceward's cases")
	if err := flags.Parse(args); err != nil {
		return cfg, err
	}
	if flags.NArg() > 0 {
		return cfg, fmt.Errorf("unexpected argument %q: lists are separated by commas", flags.Arg(0))
	}
	cfg.stores, err = choose(*storeList, contenders, contenderName, func(c contender) bool {
		return c.main || c.baseline != nil || !c.extra && !*quick || c.ours && cfg.docs != ""
	})
	if err != nil {
		return cfg, fmt.Errorf("-stores: %w", err)
	}
	comparesPostgres := slices.ContainsFunc(cfg.stores, func(c contender) bool { return c.name == ourPostgres })
	cfg.cases, err = choose(*caseList, cases, caseName, func(c benchCase) bool {
		if c.setting == vacuumed {
			return comparesPostgres
		}
		return c.setting != large || !*quick
	})
	if err != nil {
		return cfg, fmt.Errorf("-cases: %w", err)
	}
	if cfg.duration == 0 {
		cfg.duration = 30 * time.Second
		if *quick {
			cfg.duration = 12 * time.Second
		}
	}
	if cfg.dir, err = filepath.Abs(cfg.dir); err != nil {
		return cfg, err
	}
	return cfg, cfg.check()
}

func (c config) check() error {
	runs := func(wanted func(contender, benchCase) bool) bool {
		return slices.ContainsFunc(c.stores, func(store contender) bool {
			return slices.ContainsFunc(c.cases, func(bc benchCase) bool { return bc.runs(store) && wanted(store, bc) })
		})
	}
	paced := runs(func(_ contender, bc benchCase) bool { return bc.paced })
	topRate := runs(func(store contender, bc benchCase) bool { return store.name == redisName && bc.name == caseSteady })
	switch {
	case min(c.records, c.largeRecords) < minRecords || max(c.records, c.largeRecords) > maxRecords:
		return fmt.Errorf("-records and -large must be from %d to %d", minRecords, maxRecords)
	case c.duration < minDuration || c.duration > maxDuration:
		return fmt.Errorf("-duration must be from %s to %s", minDuration, maxDuration)
	case c.rate < 0:
		return errors.New("-rate must not be negative")
	case !runs(func(contender, benchCase) bool { return true }):
		return errors.New("none of these stores runs any of these cases")
	case paced && !topRate && c.rate == 0:
		return errors.New("the paced cases offer half of Redis's top rate: include the store redis and the case steady, or give -rate")
	}
	return nil
}

// choose returns the items that a list names, in their own order. An empty list means those that byDefault picks.
func choose[T any](list string, items []T, name func(T) string, byDefault func(T) bool) ([]T, error) {
	wanted := strings.FieldsFunc(strings.ToLower(list), func(r rune) bool { return r == ',' || r == ' ' })
	if slices.Contains(wanted, "all") {
		return items, nil
	}
	for _, w := range wanted {
		if _, err := find(w, items, name); err != nil {
			return nil, err
		}
	}
	return slices.DeleteFunc(slices.Clone(items), func(item T) bool {
		if len(wanted) == 0 {
			return !byDefault(item)
		}
		return !slices.Contains(wanted, name(item))
	}), nil
}

func find[T any](wanted string, items []T, name func(T) string) (T, error) {
	for _, item := range items {
		if name(item) == wanted {
			return item, nil
		}
	}
	var none T
	return none, fmt.Errorf("unknown name %q: choose from %s", wanted, names(items, name))
}

func names[T any](items []T, name func(T) string) string {
	var all []string
	for _, item := range items {
		all = append(all, name(item))
	}
	return strings.Join(all, ",")
}

func contenderName(c contender) string { return c.name }
func caseName(c benchCase) string      { return c.name }

func findContender(name string) (contender, error) { return find(name, contenders, contenderName) }
func findCase(name string) (benchCase, error)      { return find(name, cases, caseName) }
