package proxy

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/onceward/onceward/oncehttp"
)

// A lane is one direction of a link. It cuts the connection in place of every
// fifth message, at random. Messages here are small enough to arrive in one read.
type lane struct {
	mu            sync.Mutex
	dice          *rand.Rand
	seen, dropped float64
	// even drops exactly one of each five messages, the one at victim. That halves the
	// deviation in the number of replays, so a quarter of the messages meet the same bounds.
	even   bool
	victim int
}

func (l *lane) drops() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	place, roll := int(l.seen)%5, l.dice.IntN(5)
	l.seen++
	if place == 0 {
		l.victim = roll
	}
	if l.even && place != l.victim || !l.even && roll > 0 {
		return false
	}
	l.dropped++
	return true
}

func (l *lane) carry(from, to net.Conn) {
	defer from.Close()
	defer to.Close()
	for buf := make([]byte, 4096); ; {
		n, err := from.Read(buf)
		if err != nil || l.drops() {
			return
		}
		if _, err := to.Write(buf[:n]); err != nil {
			return
		}
	}
}

// link returns the address of a relay to target. After stop its lanes are idle.
func link(t *testing.T, target string, there, back *lane) (addr string, stop func()) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	var relays sync.WaitGroup
	relays.Go(func() {
		for near, err := l.Accept(); err == nil; near, err = l.Accept() {
			if far, err := net.Dial("tcp", target); assert.NoError(t, err) {
				relays.Go(func() { there.carry(near, far) })
				relays.Go(func() { back.carry(far, near) })
			}
		}
	})
	return l.Addr().String(), func() {
		_ = l.Close()
		relays.Wait()
	}
}

func TestPaymentsOverALossyLinkAreEachMadeOnce(t *testing.T) {
	payments, callers := 2000, 128
	if os.Getenv("ONCEWARD_LONG") != "" {
		payments = 10_000
	} else if testing.Short() {
		payments = 700
	}
	made := make([]atomic.Int32, payments)
	g := start(t, setup{upstream: func(w http.ResponseWriter, r *http.Request) {
		n, _ := strconv.Atoi(r.PostFormValue("payment"))
		w.WriteHeader(http.StatusCreated)
		fmt.Fprintf(w, "receipt %d of payment %d", made[n].Add(1), n)
	}})
	seed, _ := strconv.ParseUint(os.Getenv("ONCEWARD_SEED"), 10, 64)
	there, back := &lane{dice: rand.New(rand.NewPCG(seed, 1))}, &lane{dice: rand.New(rand.NewPCG(seed, 2))}
	there.even, back.even = testing.Short(), testing.Short()
	addr, stop := link(t, g.addr, there, back)
	transport, err := oncehttp.NewTransport(oncehttp.ClientOptions{
		Base: &http.Transport{MaxIdleConnsPerHost: callers}, MaxAttempts: 100, MinBackoff: time.Millisecond, MaxBackoff: 10 * time.Millisecond,
	})
	require.NoError(t, err)
	client := &http.Client{Transport: transport}

	var replays atomic.Int64
	var group errgroup.Group
	group.SetLimit(callers)
	for n := range payments {
		group.Go(func() error {
			resp, err := client.Post("http://"+addr+"/pay", "application/x-www-form-urlencoded", strings.NewReader(fmt.Sprint("payment=", n)))
			if err != nil {
				return err
			}
			defer resp.Body.Close()
			if oncehttp.OperationOf(resp).Replayed {
				replays.Add(1)
			}
			if body, _ := io.ReadAll(resp.Body); string(body) != fmt.Sprint("receipt 1 of payment ", n) {
				return fmt.Errorf("payment %d got %s: %s", n, resp.Status, body)
			}
			return nil
		})
	}
	assert.NoError(t, group.Wait())
	client.CloseIdleConnections()
	stop()

	for n := range made {
		require.EqualValues(t, 1, made[n].Load(), "payment %d", n)
	}
	assert.InDelta(t, 0.2, there.dropped/there.seen, 0.03, "requests dropped")
	assert.InDelta(t, 0.2, back.dropped/back.seen, 0.03, "responses dropped")
	assert.InDelta(t, payments/5, replays.Load(), float64(payments)/25)
	t.Logf("dropped %v of %v requests and %v of %v responses; %d answers were replays", there.dropped, there.seen, back.dropped, back.seen, replays.Load())
}
