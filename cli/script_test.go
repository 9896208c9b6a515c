package cli_test

// The scripts in testdata/script run once. Those in testdata/both run twice with the
// same expectations: on a closed file, and on a service that holds it. In each,
// ONCEWARD_DB is $WORK/once.db, and these commands are added:
//
//	record STATE SCOPE KEY [NAME=VALUE...]  make a record; Go escapes are read
//	order SCOPE KEY charge|between          make an operation that stops in that step, or between two;
//	                                        the charge of the key "paid" is written to charges.csv
//	message TOPIC KEY BODY [ERROR]          make an outbox message, parked by ERROR; sets $ID
//	ready                                   serve in a live run, and otherwise crash
//	serve                                   hold the file, and serve its admin socket
//	hold                                    hold the file, with no socket
//	crash                                   let go of the file, settling nothing
//	retry SCOPE KEY [KIND]                  print what a retry gets
//	damage TEXT                             change a byte wherever the file holds TEXT
//	exits N PROGRAM [ARG...]                exec, and check the exit status

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"
	"github.com/spf13/cobra"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/admin"
	"github.com/onceward/onceward/cli"
	"github.com/onceward/onceward/oncekey"
)

// TestMain puts the test binary on PATH under each of these names.
func TestMain(m *testing.M) {
	_ = os.Setenv("GORACE", os.Getenv("GORACE")+" atexit_sleep_ms=0")
	_ = flag.Set("test.parallel", "8") // most of these tests wait for a process or a flush; -parallel overrides it
	testscript.Main(m, map[string]func(){
		"onceward": func() { os.Exit(cli.Execute(cli.New(cli.Options{}))) },
		"shop":     func() { os.Exit(shop()) },
		"payments": payments,
	})
}

// shop is a service that mounts the commands in its own binary.
func shop() int {
	reconcilers := map[string]onceward.Reconciler{"charge": findCharge}

	root := &cobra.Command{Use: "shop"}
	root.AddCommand(cli.New(cli.Options{DB: "shop.db", Store: onceward.Options{Reconcilers: reconcilers}}))
	return cli.Execute(root)
}

func findCharge(ctx context.Context, rec *onceward.Record) (onceward.Verdict, error) {
	if rec.Key == "hangs" {
		fmt.Println("looking")
		<-ctx.Done()
	}
	if charge := rec.Notes["charge"]; charge != "" {
		return onceward.Completed(charge)
	}
	return onceward.Verdict{}, nil
}

func TestScripts(t *testing.T) {
	runScripts(t, "script", false)
	t.Run("offline", func(t *testing.T) { runScripts(t, "both", false) })
	t.Run("live", func(t *testing.T) { runScripts(t, "both", true) })
}

func runScripts(t *testing.T, folder string, live bool) {
	ready := (*scriptStore).crash
	if live {
		ready = (*scriptStore).serve
	}
	testscript.Run(t, testscript.Params{
		Dir:                 filepath.Join("testdata", folder),
		RequireExplicitExec: true,
		Setup: func(env *testscript.Env) error {
			env.Setenv("ONCEWARD_DB", filepath.Join(env.WorkDir, "once.db"))
			env.Setenv("TZ", "UTC")
			env.Values[scriptStore{}] = new(scriptStore)
			return nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			"record":  onStore((*scriptStore).record),
			"order":   onStore((*scriptStore).order),
			"message": onStore((*scriptStore).message),
			"ready":   onStore(ready),
			"serve":   onStore((*scriptStore).serve),
			"hold":    onStore(func(s *scriptStore, ts *testscript.TestScript, _ []string) { s.open(ts) }),
			"crash":   onStore((*scriptStore).crash),
			"retry":   onStore((*scriptStore).retry),
			"damage":  damage,
			"exits":   exits,
		},
	})
}

// scriptStore is the service's side of a script.
type scriptStore struct{ held *onceward.Store }

func onStore(command func(*scriptStore, *testscript.TestScript, []string)) func(*testscript.TestScript, bool, []string) {
	return func(ts *testscript.TestScript, negated bool, args []string) {
		if negated {
			ts.Fatalf("this command cannot be negated")
		}
		for i, arg := range args {
			var err error
			args[i], err = strconv.Unquote(`"` + strings.ReplaceAll(arg, `"`, `\"`) + `"`)
			ts.Check(err)
		}
		command(ts.Value(scriptStore{}).(*scriptStore), ts, args)
	}
}

var quiet = slog.New(slog.DiscardHandler)

func (s *scriptStore) open(ts *testscript.TestScript) *onceward.Store {
	if s.held == nil {
		opts := onceward.Options{Logger: quiet, LockWait: time.Minute}
		if path := ts.Getenv("ONCEWARD_KEY_FILE"); path != "" {
			opts.Keys = oncekey.File(ts.MkAbs(path))
		}
		store, err := onceward.Open(ts.MkAbs(ts.Getenv("ONCEWARD_DB")), opts)
		ts.Check(err)
		ts.Defer(func() { _ = store.Close() })
		s.held = store
	}
	return s.held
}

func (s *scriptStore) serve(ts *testscript.TestScript, _ []string) { ts.Check(admin.Serve(s.open(ts))) }

func (s *scriptStore) crash(ts *testscript.TestScript, _ []string) {
	ts.Check(s.open(ts).Close())
	s.held = nil
}

func (s *scriptStore) record(ts *testscript.TestScript, args []string) {
	set := map[string]string{"ttl": "0", "status": "0", "error": "it went wrong"}
	req := onceward.Request{Scope: args[1], Key: args[2], Fingerprint: onceward.NoFingerprint, Notes: map[string]string{}}
	for _, arg := range args[3:] {
		name, value, _ := strings.Cut(arg, "=")
		if note, ok := strings.CutPrefix(name, "note."); ok {
			req.Notes[note] = value
		}
		set[name] = value
	}
	resp := onceward.Response{Body: []byte(set["body"])}
	var err error
	req.Kind, req.OperationID = set["kind"], set["id"]
	req.TTL, err = time.ParseDuration(set["ttl"])
	ts.Check(err)
	resp.Status, err = strconv.Atoi(set["status"])
	ts.Check(err)
	if name, value, ok := strings.Cut(set["header"], ":"); ok {
		resp.Header = map[string][]string{name: {value}}
	}

	ctx, cause := context.Background(), errors.New(set["error"])
	claim, _, err := s.open(ts).Reserve(ctx, req)
	ts.Check(err)
	switch args[0] {
	case "completed":
		ts.Check(claim.Complete(ctx, resp))
	case "failed":
		ts.Check(claim.Fail(ctx, resp, cause))
	case "retryable":
		ts.Check(claim.Release(ctx, cause))
	case "unknown":
		ts.Check(claim.Abandon(ctx, resp, cause))
	}
}

func (s *scriptStore) order(ts *testscript.TestScript, args []string) {
	req := onceward.Request{
		Scope: args[0], Key: args[1], Fingerprint: onceward.NoFingerprint,
		InSteps: true, Label: "POST /orders/{id}", Input: []byte("card number"),
	}
	_, _, err := onceward.Do(context.Background(), s.open(ts), req, func(ctx context.Context, c *onceward.Claim) (string, error) {
		for _, name := range []string{"reserve", "charge"} {
			_, err := onceward.Step(ctx, c, name, func(_ context.Context, id string) (string, error) {
				if name != args[2] {
					return name + " done", nil
				}
				if req.Key == "paid" {
					ts.Check(os.WriteFile(ts.MkAbs("charges.csv"), []byte("id\n"+id+"\n"), 0o600))
				}
				return "", errors.New("timed out")
			})
			if err != nil {
				return "", err
			}
		}
		return "", errors.New("the mail server is down")
	})
	if err == nil {
		ts.Fatalf("the order did not stop")
	}
}

// retry leaves the record unknown if the work runs.
func (s *scriptStore) retry(ts *testscript.TestScript, args []string) {
	if s.held == nil {
		defer s.crash(ts, nil)
	}
	req := onceward.Request{Scope: args[0], Key: args[1], Kind: strings.Join(args[2:], ""), Fingerprint: onceward.NoFingerprint}
	switch claim, rec, err := s.open(ts).Reserve(context.Background(), req); {
	case err != nil:
		fmt.Fprintln(ts.Stdout(), err)
	case claim != nil:
		fmt.Fprintln(ts.Stdout(), "runs attempt", claim.Attempt())
		ts.Check(claim.Abandon(context.Background(), onceward.Response{}, errors.New("cut short again")))
	default:
		fmt.Fprintln(ts.Stdout(), "replays", rec.Response.Status, rec.Response.Header, string(rec.Response.Body))
	}
}

func damage(ts *testscript.TestScript, _ bool, args []string) {
	ts.Check(spoil(ts.MkAbs(ts.Getenv("ONCEWARD_DB")), args[0]))
}

// spoil writes in place, so that a service that holds the file sees it.
func spoil(path, text string) error {
	data, err := os.ReadFile(path)
	if err != nil || !bytes.Contains(data, []byte(text)) {
		return errors.Join(fmt.Errorf("the file does not hold %q", text), err)
	}
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	for at := bytes.Index(data, []byte(text)); at >= 0 && err == nil; at = bytes.Index(data, []byte(text)) {
		data[at] ^= 1
		_, err = file.WriteAt(data[at:at+1], int64(at))
	}
	return errors.Join(err, file.Close())
}

func exits(ts *testscript.TestScript, _ bool, args []string) {
	status, err := 0, ts.Exec(args[1], args[2:]...)
	if exit := new(exec.ExitError); errors.As(err, &exit) {
		status = exit.ExitCode()
	} else {
		ts.Check(err)
	}
	if strconv.Itoa(status) != args[0] {
		ts.Fatalf("the exit status is %d, not %s", status, args[0])
	}
}
