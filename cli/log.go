package cli

import (
	"io"
	"log/slog"
	"strings"

	"github.com/onceward/onceward/internal/human"
)

// logger shows the warnings of a store that a command has opened. With no service there
// is no other log, and they may be the only trace of an unknown record that was dropped.
func (a *app) logger(stderr io.Writer) *slog.Logger {
	return slog.New(slog.NewTextHandler(logLines{a, stderr}, &slog.HandlerOptions{Level: slog.LevelWarn}))
}

// logLines takes a line at a time. It keeps each clear of the progress bar, and escapes
// DEL, which slog lets through.
type logLines struct {
	app *app
	out io.Writer
}

func (l logLines) Write(line []byte) (_ int, err error) {
	write := func() { _, err = io.WriteString(l.out, human.Prose(strings.TrimSuffix(string(line), "\n"))+"\n") }
	if bar := l.app.bar.Load(); bar != nil {
		bar.aside(write)
	} else {
		write()
	}
	return len(line), err
}
