package main

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"iter"
	"math/rand/v2"
	"time"
)

const (
	bodyBytes    = 512
	payloadBytes = 128
	// retention is that of the records that outlast the run.
	retention = 24 * time.Hour
)

func afterTheRun() time.Time { return time.Now().Add(retention) }

// A request is one operation. Its payload and body are shared, and must not be changed.
type request struct {
	scope, key    string // only Onceward has scopes
	payload, body []byte
	due           time.Time // when its record expires
}

func (r request) ttl() time.Duration { return max(time.Until(r.due), time.Millisecond) }

func (r request) fingerprint() fingerprint { return sha256.Sum256(r.payload) }

// noise is what payloads and bodies are cut from: free to produce, and incompressible within any store's block.
var noise = func() []byte {
	b := make([]byte, 1<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b) // never fails
	return b
}()

// nthRequest is a function of n alone, so that every store gets the same requests and a replay can be
// checked without remembering anything. Keys have the shape of random UUIDs.
func nthRequest(n int, due time.Time) request {
	var source rand.PCG
	source.Seed(uint64(n), uint64(n))
	var id [16]byte
	binary.BigEndian.PutUint64(id[:8], source.Uint64())
	binary.BigEndian.PutUint64(id[8:], source.Uint64())
	key := make([]byte, 0, 36)
	for _, group := range [][]byte{id[:4], id[4:6], id[6:8], id[8:10]} {
		key = append(hex.AppendEncode(key, group), '-')
	}
	key = hex.AppendEncode(key, id[10:])
	at := source.Uint64() % uint64(len(noise)-bodyBytes)
	return request{scope: "bench", key: string(key), payload: noise[at:][:payloadBytes], body: noise[at:][:bodyBytes], due: due}
}

// inBatches calls write with up to size requests at a time.
func inBatches(reqs iter.Seq[request], size int, write func([]request) error) error {
	var batch []request
	for req := range reqs {
		batch = append(batch, req)
		if len(batch) == size {
			if err := write(batch); err != nil {
				return err
			}
			batch = batch[:0]
		}
	}
	if len(batch) == 0 {
		return nil
	}
	return write(batch)
}

// writePair reserves and completes a new key.
func writePair(ctx context.Context, s store, req request) error {
	complete, _, err := s.reserve(ctx, req)
	if err != nil {
		return err
	}
	if complete == nil {
		return fmt.Errorf("new key %s was replayed", req.key)
	}
	return complete(ctx, req.body)
}

// readBack retries a completed request, and insists on the first answer.
func readBack(ctx context.Context, s store, req request) error {
	complete, body, err := s.reserve(ctx, req)
	if err != nil {
		return err
	}
	if complete != nil || !bytes.Equal(body, req.body) {
		return fmt.Errorf("completed key %s did not replay its body", req.key)
	}
	return nil
}
