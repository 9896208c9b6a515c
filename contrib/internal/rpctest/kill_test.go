package rpctest

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/code"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/contrib/oncerpc"
)

// With this variable the test below is its own server, on the store that the variable names.
const asServer = "RPCTEST_SERVE"

// serveUntilKilled prints its address, and then the key of each call that its handler gets.
func serveUntilKilled(t *testing.T, p pair, path string) {
	store, err := onceward.Open(path, onceward.Options{Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	r := start(t, p, config{opened: store, handler: func(ctx context.Context, in *invocation) (*payment, error) {
		key := in.req.(*charge).GetRequestId()
		fmt.Println(key)
		if key == "cut" {
			<-ctx.Done()
		}
		return &payment{Id: key}, nil
	}})
	fmt.Println(r.addr)
	_, _ = io.Copy(io.Discard, os.Stdin) // it ends with the test that started it
}

func TestAfterAKillAnAnsweredCallIsReplayedAndARunningOneIsHeld(t *testing.T) {
	p := anyPair(t)
	if path := os.Getenv(asServer); path != "" {
		serveUntilKilled(t, p, path)
		return
	}
	path := filepath.Join(t.TempDir(), "once.db")
	server := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	server.Env = append(os.Environ(), asServer+"="+path)
	_, err := server.StdinPipe()
	require.NoError(t, err)
	stdout, err := server.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, server.Start())
	lines := bufio.NewScanner(stdout)
	line := func() string {
		require.True(t, lines.Scan(), "the server has ended")
		return lines.Text()
	}

	before := &rig{t: t, client: p.client.dial(t, line(), nil)}
	paid(t, before.charge("answered"), "answered")
	cut := make(chan answer, 1)
	go func() { cut <- before.charge("cut") }()
	require.Equal(t, []string{"answered", "cut"}, []string{line(), line()})
	require.NoError(t, server.Process.Kill())
	require.Error(t, server.Wait())
	assert.Equal(t, code.Code_UNAVAILABLE, (<-cut).code())

	store, err := onceward.Open(path, onceward.Options{Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	defer store.Close()
	after := start(t, p, config{opened: store})
	paid(t, after.charge("answered"), "answered")
	refused(t, after.charge("cut"), oncerpc.ReasonOutcomeUnknown, code.Code_UNKNOWN)
	assert.Zero(t, after.runs.Load())
}
