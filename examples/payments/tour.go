package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
)

// A tour drives copies of this program that run with -listen. It prints what
// they really answer, and stops if that is not what it has announced.
type tour struct {
	ctx    context.Context
	dir    string
	client *http.Client

	child  *exec.Cmd
	output *bufio.Scanner
	url    string
}

func runTour(ctx context.Context, dir string) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	// Without keep-alive the transport never resends a request by itself.
	t := &tour{ctx: ctx, dir: dir, client: &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}}
	defer t.kill()

	fmt.Printf("The account opens with a balance of %d.\n", openingBalance)
	for i, step := range []struct {
		title   string
		do      func() error
		balance int64
	}{
		{"A first payment", func() error {
			return t.restartAndPay("order-1", 100, "201 Created")
		}, 900},
		{"The same request again is replayed", func() error {
			return t.pay("order-1", 100, "201 Created (replayed)")
		}, 900},
		{"The same key with a changed amount is refused", func() error {
			return t.pay("order-1", 999, "422 request_mismatch")
		}, 900},
		{"50 concurrent duplicates make one payment", t.payFiftyTimes, 850},
		{"After kill -9 and a restart, the first payment is still replayed", func() error {
			return t.restartAndPay("order-1", 100, "201 Created (replayed)")
		}, 850},
		{"After kill -9 in mid-payment, the store does not guess", t.killInMidPayment, 825},
		{"Restarted with a reconciler, the service finds that charge at the bank and replays it", func() error {
			return t.restartAndPay("order-3", 25, "201 Created (replayed)", "-reconcile=true")
		}, 825},
	} {
		fmt.Printf("\n%d. %s\n", i+1, step.title)
		if err := step.do(); err != nil {
			return err
		}
		if err := t.showBalance(step.balance); err != nil {
			return err
		}
	}
	fmt.Println("\nThree orders, three charges.")
	return nil
}

func (t *tour) payFiftyTimes() error {
	var group errgroup.Group
	var answers [50]answer
	showRequest("order-2", 50)
	for i := range answers {
		group.Go(func() (err error) {
			answers[i], err = t.post("order-2", 50)
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	counts := map[answer]int{}
	for _, a := range answers {
		counts[a]++
	}
	first, replay := answer{"201 Created", answers[0].body}, answer{"201 Created (replayed)", answers[0].body}
	if counts[first] != 1 || counts[replay] != len(answers)-1 {
		return fmt.Errorf("expected one payment and its replays, got %v", counts)
	}
	fmt.Printf("   <- %d x %s\n   <- %d x %s\n", counts[first], first, counts[replay], replay)
	return nil
}

func (t *tour) killInMidPayment() error {
	if err := t.restart("-stall"); err != nil {
		return err
	}
	showRequest("order-3", 25)
	lost := make(chan error, 1)
	go func() {
		_, err := t.post("order-3", 25)
		lost <- err
	}()
	if _, err := t.await(stalled); err != nil {
		return err
	}
	fmt.Println("   the bank has charged, and the service has not answered yet")
	if err := t.restart(); err != nil {
		return err
	}
	if <-lost == nil {
		return errors.New("the killed service answered")
	}
	fmt.Println("   <- no answer: the connection broke")
	return t.pay("order-3", 25, "409 outcome_unknown")
}

func (t *tour) restartAndPay(key string, amount int, want string, flags ...string) error {
	if err := t.restart(flags...); err != nil {
		return err
	}
	return t.pay(key, amount, want)
}

func (t *tour) pay(key string, amount int, want string) error {
	showRequest(key, amount)
	got, err := t.post(key, amount)
	if err != nil {
		return err
	}
	fmt.Println("   <-", got)
	if got.summary != want {
		return fmt.Errorf("expected %s", want)
	}
	return nil
}

func showRequest(key string, amount int) {
	fmt.Printf("   -> POST /payments  Idempotency-Key: %s  {\"amount\":%d}\n", key, amount)
}

func (t *tour) showBalance(want int64) error {
	got, err := t.send(http.MethodGet, "/balance", nil, "")
	if err != nil {
		return err
	}
	var account struct{ Balance int64 }
	if err := json.Unmarshal([]byte(got.body), &account); err != nil {
		return err
	}
	fmt.Println("   balance:", account.Balance)
	if account.Balance != want {
		return fmt.Errorf("expected a balance of %d", want)
	}
	return nil
}

type answer struct{ summary, body string }

func (a answer) String() string { return a.summary + "  " + a.body }

func (t *tour) post(key string, amount int) (answer, error) {
	header := http.Header{"Idempotency-Key": {key}, "Content-Type": {"application/json"}}
	return t.send(http.MethodPost, "/payments", header, fmt.Sprintf(`{"amount":%d}`, amount))
}

func (t *tour) send(method, path string, header http.Header, body string) (answer, error) {
	req, err := http.NewRequestWithContext(t.ctx, method, t.url+path, strings.NewReader(body))
	if err != nil {
		return answer{}, err
	}
	if header != nil {
		req.Header = header
	}
	resp, err := t.client.Do(req)
	if err != nil {
		return answer{}, err
	}
	defer resp.Body.Close()
	data, err := io.ReadAll(resp.Body)
	a := answer{resp.Status, strings.TrimSpace(string(data))}
	var problem struct{ Code, Detail string }
	if json.Unmarshal(data, &problem) == nil && problem.Code != "" {
		a = answer{fmt.Sprint(resp.StatusCode, " ", problem.Code), problem.Detail}
	}
	if resp.Header.Get("Idempotent-Replayed") == "true" {
		a.summary += " (replayed)"
	}
	return a, err
}

// restart kills the service, if one runs, and starts another on the same files.
func (t *tour) restart(flags ...string) error {
	if t.child != nil {
		fmt.Printf("   kill -9 %d, and restart\n", t.child.Process.Pid)
		t.kill()
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	child := exec.CommandContext(t.ctx, self, append([]string{"-listen=127.0.0.1:0", "-dir=" + t.dir, "-reconcile=false"}, flags...)...)
	child.Stderr = os.Stderr
	stdout, err := child.StdoutPipe()
	if err != nil {
		return err
	}
	if err := child.Start(); err != nil {
		return err
	}
	t.child, t.output = child, bufio.NewScanner(stdout)
	t.url, err = t.await(listeningOn)
	return err
}

func (t *tour) kill() {
	if t.child != nil {
		_ = t.child.Process.Kill()
		_ = t.child.Wait() // reports the kill
		t.child = nil
	}
}

// await returns the rest of the service's next line that starts with prefix.
func (t *tour) await(prefix string) (string, error) {
	for t.output.Scan() {
		if rest, ok := strings.CutPrefix(t.output.Text(), prefix); ok {
			return rest, nil
		}
	}
	return "", fmt.Errorf("the service ended before it printed %q", prefix)
}
