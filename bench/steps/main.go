// Command steps measures an operation of three steps on Onceward and on hand-written SQLite
// checkpoints, and how the bytes that an operation writes grow with its steps.
// bench/README.md describes the method.
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"time"
)

const (
	manyCallers = 64
	// rounds are taken by each contender in turn, so that a slow spell of the disk falls on all.
	rounds = 3
)

func main() {
	dir := flag.String("dir", os.TempDir(), "a `folder` on the disk to measure")
	duration := flag.Duration("duration", 5*time.Second, "how long each round of a contender lasts")
	flag.Parse()
	if flag.NArg() > 0 || *duration <= 0 {
		flag.Usage()
		os.Exit(2)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := reportRates(ctx, os.Stdout, *dir, []int{1, manyCallers}, *duration)
	if err == nil {
		err = reportGrowth(ctx, os.Stdout, *dir)
	}
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "steps:", err)
		os.Exit(1)
	}
}

// reportRates prints each contender's median rate at each number of callers, and the first contender's over it.
func reportRates(ctx context.Context, out io.Writer, dir string, loads []int, duration time.Duration) error {
	fmt.Fprintln(out, "| | Callers | Operations a second | Least to most | Onceward over it |\n|---|--:|--:|--:|--:|")
	for _, callers := range loads {
		rates := make([][]float64, len(contenders))
		for range rounds {
			for i, c := range contenders {
				rate, err := measureRate(ctx, c, dir, callers, duration)
				if err != nil {
					return fmt.Errorf("%s: %w", c.name, err)
				}
				rates[i] = append(rates[i], rate)
			}
		}
		for i, c := range contenders {
			slices.Sort(rates[i])
			median := rates[i][rounds/2]
			fmt.Fprintf(out, "| %s | %d | %.0f | %.0f to %.0f | %.2f× |\n", c.name, callers, median, rates[i][0], rates[i][rounds-1], rates[0][rounds/2]/median)
		}
	}
	return nil
}

func reportGrowth(ctx context.Context, out io.Writer, dir string) error {
	const stepsInAll = 4000
	fmt.Fprintln(out, "\n| Steps | KiB written an operation | KiB a step | KiB a step that reach the device |\n|--:|--:|--:|--:|")
	for _, steps := range []int{10, 100, 1000} {
		w, err := measureWrites(ctx, dir, steps, stepsInAll/steps)
		if err != nil {
			return err
		}
		fmt.Fprintf(out, "| %d | %.0f | %.1f | %.1f |\n", steps, w.given*float64(steps)/1024, w.given/1024, w.device/1024)
	}
	return nil
}
