package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"iter"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/redis/rueidis"

	"github.com/onceward/onceward/internal/testing/pgtest"
)

type redisOptions struct {
	// pipelined sends all callers' commands down one connection, which is the fastest way to use
	// Redis under load. Otherwise each caller takes a connection from a pool, as most clients do.
	pipelined bool
}

type redisStore struct {
	server *process
	client rueidis.Client
}

func (o redisOptions) open(ctx context.Context, dir string, callers int) (store, error) {
	port, err := pgtest.FreePort()
	if err != nil {
		return nil, err
	}
	password, log := rand.Text(), filepath.Join(dir, "log")
	cmd := exec.Command("redis-server", "-")
	cmd.Dir = dir
	cmd.Stdin = strings.NewReader(fmt.Sprintf(
		"bind 127.0.0.1\nport %d\nrequirepass %s\nlogfile log\nsave \"\"\nappendonly yes\nappendfsync always\n", port, password))
	cmd.Stderr = os.Stderr
	s := new(redisStore)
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
		return s.client.Do(ctx, s.client.B().Set().Key(req.key).Value(redisValue(fp, body)).Xx().Px(req.ttl()).Build()).Error()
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
			commands[i] = s.client.B().Set().Key(req.key).Value(redisValue(req.fingerprint(), req.body)).Px(req.ttl()).Build()
		}
		for _, result := range s.client.DoMulti(ctx, commands...) {
			if err := result.Error(); err != nil {
				return err
			}
		}
		return nil
	})
	if err == nil {
		err = s.rewriteLog(ctx)
	}
	return errors.Join(err, s.configureLog(ctx, "always", "100"))
}

// settle has nothing to do: each load ends with a rewrite.
func (s *redisStore) settle(context.Context) error { return nil }

// rewriteLog rewrites the append-only file, so that the next automatic rewrite owes nothing to a load.
func (s *redisStore) rewriteLog(ctx context.Context) error {
	err := s.client.Do(ctx, s.client.B().Bgrewriteaof().Build()).Error()
	if err != nil && !strings.Contains(err.Error(), "already in progress") {
		return err
	}
	return poll(ctx, func() (bool, error) {
		rewriting, err := s.info(ctx, "persistence", "aof_rewrite_in_progress")
		return rewriting == "0", err
	})
}

// removed counts the expired keys that Redis has found, which it does by sampling.
func (s *redisStore) removed(ctx context.Context) (int, error) {
	return s.counter(ctx, "stats", "expired_keys")
}

func (s *redisStore) rewrites(ctx context.Context) (int, error) {
	return s.counter(ctx, "persistence", "aof_rewrites")
}

func (s *redisStore) counter(ctx context.Context, section, field string) (int, error) {
	text, err := s.info(ctx, section, field)
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(text)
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
