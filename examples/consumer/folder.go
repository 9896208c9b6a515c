package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncequeue"
)

// folder stands in for a broker and its adapter. Each file in its folder "queue" is a message.
type folder string

func (f folder) file(id string) string { return filepath.Join(string(f), "queue", id) }

// consume delivers each message until the queue is empty.
func (f folder) consume(ctx context.Context, guard *oncequeue.Guard, handle oncequeue.Handler) error {
	for try := 1; ; try++ {
		files, err := os.ReadDir(f.file(""))
		if err != nil || len(files) == 0 {
			return err
		}
		var delay time.Duration
		for _, file := range files {
			id := file.Name()
			body, err := os.ReadFile(f.file(id))
			if err != nil {
				return err
			}
			out := guard.Handle(ctx, oncequeue.Delivery{Message: oncequeue.Message{ID: id, Body: body}, Try: try}, handle)
			crashPoint("before-ack")
			switch out.Action {
			case onceward.Acknowledge, onceward.DeadLetter:
				err = os.Remove(f.file(id))
			case onceward.Redeliver, onceward.Hold:
				delay = max(delay, out.Delay) // it stays in the queue, with no limit on its deliveries
			}
			if err != nil {
				return err
			}
			fmt.Printf("%q: %v\n", id, out.Action)
		}
		time.Sleep(delay)
	}
}

// deadLetter gives the message's file a second name, outside the queue.
func (f folder) deadLetter(_ context.Context, letter oncequeue.Letter) error {
	name := fmt.Sprintf("dead-%s-%d", letter.ID, time.Now().UnixNano())
	return os.Link(f.file(letter.ID), filepath.Join(string(f), name))
}
