package main

import (
	"bufio"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/onceui"
)

const addressVariable = "TWOSTEPS_TEST_ADDRESS"

func TestMain(m *testing.M) {
	if given := os.Getenv(addressVariable); given != "" {
		address = given
		main()
		return
	}
	os.Exit(m.Run())
}

// service is the program, in a process of its own.
type service struct {
	cmd     *exec.Cmd
	address string
	log     *bufio.Reader
}

func start(t *testing.T, dir string) service {
	free, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	require.NoError(t, free.Close())
	self, err := os.Executable()
	require.NoError(t, err)
	s := service{cmd: exec.Command(self), address: free.Addr().String()}
	s.cmd.Dir, s.cmd.Env = dir, append(os.Environ(), addressVariable+"="+s.address)
	log, err := s.cmd.StderrPipe()
	require.NoError(t, err)
	s.log = bufio.NewReader(log)
	require.NoError(t, s.cmd.Start())
	t.Cleanup(func() { s.kill() })
	require.Eventually(t, func() bool {
		conn, err := net.Dial("tcp", s.address)
		return err == nil && conn.Close() == nil
	}, time.Minute, 10*time.Millisecond)
	return s
}

// kill returns the rest of the log.
func (s service) kill() string {
	_ = s.cmd.Process.Kill()
	rest, _ := io.ReadAll(s.log)
	_ = s.cmd.Wait()
	return string(rest)
}

// order sends the request that the manual gives to curl, and returns the status and the body.
func (s service) order(curl []string) string {
	req, err := http.NewRequest(curl[1], "http://"+s.address+curl[2], nil)
	if err != nil {
		return err.Error()
	}
	req.Header.Set(curl[3], curl[4])
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return err.Error()
	}
	defer resp.Body.Close()
	body, _ := io.ReadAll(resp.Body)
	return strconv.Itoa(resp.StatusCode) + " " + string(body)
}

// resolveInConsole gives the manual's verdict, and returns the page on which it did so.
func resolveInConsole(t *testing.T, path string) string {
	store, err := onceward.Open(path, onceward.Options{MustExist: true})
	require.NoError(t, err)
	defer store.Close()
	console, err := onceui.Handler(store, onceui.Options{
		Authorize: func(*http.Request) (string, onceui.Access) { return "operator", onceui.Write },
	})
	require.NoError(t, err)
	const record = "http://localhost/record?scope=shared&key=order-7"
	page := httptest.NewRecorder()
	console.ServeHTTP(page, httptest.NewRequest(http.MethodGet, record, nil))
	revision := regexp.MustCompile(`name="revision" value="(\d+)"`).FindStringSubmatch(page.Body.String())
	require.NotNil(t, revision, page.Body.String())

	form := url.Values{"revision": {revision[1]}, "as": {"completed"}, "body": {`"ch_1"`}, "reason": {"the bank has it"}, "do": {"confirm"}}
	confirm := httptest.NewRequest(http.MethodPost, record, strings.NewReader(form.Encode()))
	confirm.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	answer := httptest.NewRecorder()
	console.ServeHTTP(answer, confirm)
	require.Equal(t, http.StatusSeeOther, answer.Code, answer.Body.String())
	return page.Body.String()
}

func TestTheManualsServiceIsKilledAndResolvedInTheConsole(t *testing.T) {
	manual, err := os.ReadFile("../../docs/library.md")
	require.NoError(t, err)
	curl := regexp.MustCompile(`curl -X (\w+) http://` + address + `(\S+) -H '(\S+): (\S+)'`).FindStringSubmatch(string(manual))
	require.NotNil(t, curl)
	dir := t.TempDir()

	first := start(t, dir)
	go first.order(curl)
	var stepID string
	for charged := false; !charged; {
		line, err := first.log.ReadString('\n')
		require.NoError(t, err)
		_, stepID, charged = strings.Cut(strings.TrimSpace(line), "the bank made charge ch_1 for ")
	}
	require.NotContains(t, first.kill(), "sent the receipt")

	second := start(t, dir)
	require.Regexp(t, `^409 .*"outcome_unknown"`, second.order(curl))
	require.NotContains(t, second.kill(), "the bank made")

	page := resolveInConsole(t, filepath.Join(dir, "orders.db"))
	for _, shown := range []string{stepID, "It happened", "Review"} {
		require.Contains(t, page, shown)
	}

	third := start(t, dir)
	require.Equal(t, "200 paid by ch_1\n", third.order(curl))
	require.Equal(t, "200 paid by ch_1\n", third.order(curl))
	log := third.kill()
	require.NotContains(t, log, "the bank made")
	require.Equal(t, 1, strings.Count(log, "sent the receipt"))
}
