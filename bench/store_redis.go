package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"iter"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/redis/rueidis"

	"github.com/onceward/onceward/internal/testing/pgtest"
)

type redisOptions struct {
	durable bool
	// pipelined sends all callers' commands down one connection, which is the fastest way to use
	// Redis under load. Otherwise each caller takes a connection from a pool, as most clients do.
	pipelined bool
}

type redisStore struct {
	server  *process
	client  rueidis.Client
	durable bool
	expired int // the server's count at the last sweep
}

func (o redisOptions) open(ctx context.Context, dir string, callers int) (store, error) {
	port, err := pgtest.FreePort()
	if err != nil {
		return nil, err
	}
	password, log := rand.Text(), filepath.Join(dir, "log")
	appendOnly := "no"
	if o.durable {
		appendOnly = "yes"
	}
	cmd := exec.Command("redis-server", "-")
	cmd.Dir = dir
	cmd.Stdin = strings.NewReader(fmt.Sprintf(
		"bind 127.0.0.1\nport %d\nrequirepass %s\nlogfile log\nsave \"\"\nappendonly %s\nappendfsync always\n", port, password, appendOnly))
	cmd.Stderr = os.Stderr
	s := &redisStore{durable: o.durable}
	if s.server, err = startProcess(cmd); err != nil {
		return nil, fmt.Errorf("%w (on Debian: apt-get install redis-server)", err)
	}
	// The log says that this server has the port. Dialling it could reach a stranger who took it first.
	err = poll(ctx, func() (bool, error) {
		text, _ := os.ReadFile(log) // absent at first
		select {
		case <-s.server.exited:
			return false, fmt.Errorf("redis-server exited: %s", text)
		default:
			return strings.Contains(string(text), "Ready to accept connections"), nil
		}
	})
	if err == nil {
		s.client, err = rueidis.NewClient(rueidis.ClientOption{
			InitAddress: []string{"127.0.0.1:" + strconv.Itoa(port)}, Password: password,
			ForceSingleClient: true, DisableCache: true, DisableRetry: true, PipelineMultiplex: -1,
			DisableAutoPipelining: !o.pipelined, BlockingPoolSize: callers + 1,
			Dialer: net.Dialer{KeepAlive: time.Hour}, // a ping caught by a pause would time out
		})
	}
	if err != nil {
		s.server.kill()
		return nil, err
	}
	return s, nil
}

// Redis expires keys itself, so its entries carry no expiry.
func redisValue(fp fingerprint, body []byte) string {
	return rueidis.BinaryString(append(fp[:], body...))
}

func (s *redisStore) reserve(ctx context.Context, req request) (completer, []byte, error) {
	fp := req.fingerprint()
	// SET with NX and GET (Redis 7) reserves or reads in one command, with no script.
	found, err := s.client.Do(ctx, s.client.B().Set().Key(req.key).Value(redisValue(fp, nil)).Nx().Get().Px(retention).Build()).AsBytes()
	if err == nil {
		body, err := replay(fp, found[:len(fp)], found[len(fp):])
		return nil, body, err
	}
	if !rueidis.IsRedisNil(err) {
		return nil, nil, err
	}
	return func(ctx context.Context, body []byte) error {
		return s.client.Do(ctx, s.client.B().Set().Key(req.key).Value(redisValue(fp, body)).Xx().Px(req.ttl).Build()).Error()
	}, nil, nil
}

// configureLog sets when the append-only file is flushed, and by how many percent it grows before it is rewritten.
func (s *redisStore) configureLog(ctx context.Context, fsync, growth string) error {
	return s.client.Do(ctx, s.client.B().ConfigSet().ParameterValue().
		ParameterValue("appendfsync", fsync).ParameterValue("auto-aof-rewrite-percentage", growth).Build()).Error()
}

func (s *redisStore) load(ctx context.Context, reqs iter.Seq[request]) error {
	if err := s.configureLog(ctx, "no", "0"); err != nil {
		return err
	}
	err := inBatches(reqs, 1000, func(batch []request) error {
		commands := make(rueidis.Commands, len(batch))
		for i, req := range batch {
			commands[i] = s.client.B().Set().Key(req.key).Value(redisValue(req.fingerprint(), req.body)).Px(req.ttl).Build()
		}
		for _, result := range s.client.DoMulti(ctx, commands...) {
			if err := result.Error(); err != nil {
				return err
			}
		}
		return nil
	})
	return errors.Join(err, s.configureLog(ctx, "always", "100"))
}

// settle rewrites the append-only file, so that the next automatic rewrite is as far away as it can be.
func (s *redisStore) settle(ctx context.Context) error {
	if !s.durable {
		return nil
	}
	err := s.client.Do(ctx, s.client.B().Bgrewriteaof().Build()).Error()
	if err != nil && !strings.Contains(err.Error(), "already in progress") {
		return err
	}
	return poll(ctx, func() (bool, error) {
		rewriting, err := s.info(ctx, "persistence", "aof_rewrite_in_progress")
		return rewriting == "0", err
	})
}

// sweep only counts: Redis finds expired keys by itself, by sampling.
func (s *redisStore) sweep(ctx context.Context) (int, error) {
	text, err := s.info(ctx, "stats", "expired_keys")
	if err != nil {
		return 0, err
	}
	before := s.expired
	s.expired, err = strconv.Atoi(text)
	return s.expired - before, err
}

func (s *redisStore) version(ctx context.Context) (string, error) {
	version, err := s.info(ctx, "server", "redis_version")
	return "Redis " + version, err
}

func (s *redisStore) info(ctx context.Context, section, field string) (string, error) {
	text, err := s.client.Do(ctx, s.client.B().Info().Section(section).Build()).ToString()
	_, rest, _ := strings.Cut(text, "\n"+field+":")
	value, _, _ := strings.Cut(rest, "\r")
	return value, err
}

func (s *redisStore) close() error {
	s.client.Close()
	s.server.kill()
	return nil
}
