package cli

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/human"
	"github.com/onceward/onceward/internal/operator"
)

func (a *app) statsCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "stats",
		Short: "Count the records, and what a live service has done",
		RunE: func(cmd *cobra.Command, _ []string) error {
			return a.withTarget(cmd, surveying, func(ctx context.Context, t operator.Target) error {
				st, err := operator.Stats.Call(ctx, t, operator.None{})
				if err != nil {
					return err
				}
				_, live := t.(*operator.Remote)
				if a.json {
					return emit(a.printer(cmd), statsObject(&st, live))
				}
				a.printer(cmd).rows(statsRows(&st, live))
				return nil
			})
		},
	}
}

type statsJSON struct {
	Running          int64   `json:"running"`
	Completed        int64   `json:"completed"`
	Failed           int64   `json:"failed"`
	Retryable        int64   `json:"retryable"`
	Unknown          int64   `json:"unknown"`
	Overdue          int64   `json:"overdue"`
	OldestUnknown    float64 `json:"oldest_unknown_seconds"`
	OldestOverdue    float64 `json:"oldest_overdue_seconds"`
	Unfinished       int64   `json:"unfinished"`
	OldestUnfinished float64 `json:"oldest_unfinished_seconds"`
	SweepBacklog     int64   `json:"sweep_backlog"`
	FileBytes        int64   `json:"file_bytes"`
	UsedBytes        int64   `json:"used_bytes"`

	Messages       int64   `json:"outbox_messages"`
	ParkedMessages int64   `json:"outbox_parked"`
	OldestMessage  float64 `json:"oldest_message_seconds"`

	Encryption encryptionJSON `json:"encryption"`
	RestoredAt time.Time      `json:"restored_at,omitzero"`

	// Service is what only a running service knows.
	Service *serviceJSON `json:"service,omitzero"`
}

type encryptionJSON struct {
	Encrypted  bool     `json:"encrypted"`
	Key        string   `json:"key,omitzero"`
	NeededKeys []string `json:"needed_keys"`
	Plaintext  bool     `json:"plaintext_remains"`
	Unfinished bool     `json:"rekey_unfinished"`
}

func encryptionObject(e onceward.Encryption) encryptionJSON {
	return encryptionJSON{Encrypted: e.Key != "", Key: e.Key, NeededKeys: e.Needed, Plaintext: e.Plaintext || e.Key == "", Unfinished: e.Unfinished}
}

type serviceJSON struct {
	QuotaBytes          int64         `json:"quota_bytes"`
	FirstRuns           uint64        `json:"first_runs"`
	Reruns              uint64        `json:"reruns"`
	Replays             uint64        `json:"replays"`
	Unguarded           uint64        `json:"unguarded"`
	Mismatches          uint64        `json:"mismatches"`
	InProgressRefusals  uint64        `json:"in_progress_refusals"`
	UnknownRefusals     uint64        `json:"unknown_refusals"`
	UnavailableRefusals uint64        `json:"unavailable_refusals"`
	TooOldRefusals      uint64        `json:"too_old_refusals"`
	CompletedVerdicts   uint64        `json:"completed_verdicts"`
	FailedVerdicts      uint64        `json:"failed_verdicts"`
	RetryableVerdicts   uint64        `json:"retryable_verdicts"`
	ReconcileErrors     uint64        `json:"reconcile_errors"`
	Discrepancies       uint64        `json:"discrepancies"`
	Unrecorded          uint64        `json:"unrecorded"`
	Swept               uint64        `json:"swept"`
	UnknownDropped      uint64        `json:"unknown_dropped"`
	DamageSeen          uint64        `json:"damage_seen"`
	Failovers           uint64        `json:"failovers"`
	Restores            uint64        `json:"restores"`
	CommitLatency       histogramJSON `json:"commit_latency"`
	RetryDelay          histogramJSON `json:"retry_delay"`
}

type histogramJSON struct {
	Count   uint64    `json:"count"`
	Seconds float64   `json:"sum_seconds"`
	Bounds  []float64 `json:"bounds_seconds"`
	Counts  []uint64  `json:"cumulative_counts"`
}

func statsObject(st *onceward.Stats, live bool) statsJSON {
	object := statsJSON{
		Running: st.Running, Completed: st.Completed, Failed: st.Failed, Retryable: st.Retryable, Unknown: st.Unknown,
		Overdue: st.Overdue, OldestUnknown: st.OldestUnknown.Seconds(), OldestOverdue: st.OldestOverdue.Seconds(),
		Unfinished: st.Unfinished, OldestUnfinished: st.OldestUnfinished.Seconds(),
		SweepBacklog: st.SweepBacklog, FileBytes: st.FileBytes, UsedBytes: st.UsedBytes,
		Messages: st.Messages, ParkedMessages: st.ParkedMessages, OldestMessage: st.OldestMessage.Seconds(),
		Encryption: encryptionObject(st.Encryption),
		RestoredAt: st.RestoredAt.UTC(),
	}
	if live {
		object.Service = &serviceJSON{
			QuotaBytes: st.QuotaBytes, FirstRuns: st.FirstRuns, Reruns: st.Reruns, Replays: st.Replays, Mismatches: st.Mismatches,
			InProgressRefusals: st.InProgressRefusals, UnknownRefusals: st.UnknownRefusals, UnavailableRefusals: st.UnavailableRefusals,
			CompletedVerdicts: st.CompletedVerdicts, FailedVerdicts: st.FailedVerdicts, RetryableVerdicts: st.RetryableVerdicts,
			ReconcileErrors: st.ReconcileErrors, Discrepancies: st.Discrepancies, Unrecorded: st.Unrecorded,
			Swept: st.Swept, UnknownDropped: st.UnknownDropped, DamageSeen: st.DamageSeen, Unguarded: st.Unguarded, TooOldRefusals: st.TooOldRefusals,
			Failovers: st.Failovers, Restores: st.Restores,
			CommitLatency: histogramObject(st.CommitLatency), RetryDelay: histogramObject(st.RetryDelay),
		}
	}
	return object
}

func histogramObject(h onceward.Histogram) histogramJSON {
	object := histogramJSON{Count: h.Count, Seconds: h.Seconds, Counts: h.Counts}
	for _, bound := range h.Bounds {
		object.Bounds = append(object.Bounds, bound.Seconds())
	}
	return object
}

func statsRows(st *onceward.Stats, live bool) [][]string {
	aged := func(n int64, oldest time.Duration) string {
		if n == 0 {
			return "0"
		}
		return fmt.Sprintf("%d, the oldest for %s", n, human.Span(oldest))
	}
	rows := [][]string{
		{"running", fmt.Sprint(st.Running)},
		{"overdue", aged(st.Overdue, st.OldestOverdue)},
		{"unknown", aged(st.Unknown, st.OldestUnknown)},
		{"completed", fmt.Sprint(st.Completed)},
		{"failed", fmt.Sprint(st.Failed)},
		{"retryable", fmt.Sprint(st.Retryable)},
		{"unfinished", aged(st.Unfinished, st.OldestUnfinished)},
		{"to be swept", fmt.Sprint(st.SweepBacklog)},
		{"size", fmt.Sprintf("%s, of which %s is used", human.Size(st.FileBytes), human.Size(st.UsedBytes))},
		{"contents", operator.DescribeEncryption(st.Encryption)},
	}
	if st.Messages > 0 {
		rows = append(rows, []string{"outbox", aged(st.Messages, st.OldestMessage)}, []string{"parked", fmt.Sprint(st.ParkedMessages)})
	}
	if !st.RestoredAt.IsZero() {
		rows = append(rows, []string{"last restore", human.Moment(st.RestoredAt)})
	}
	if !live {
		return rows
	}
	return append(rows, [][]string{
		{"quota", human.Size(st.QuotaBytes)},
		{},
		{"Since the service started:"},
		{"first runs", fmt.Sprint(st.FirstRuns)},
		{"reruns", fmt.Sprint(st.Reruns)},
		{"replays", fmt.Sprint(st.Replays)},
		{"unguarded, with no key", fmt.Sprint(st.Unguarded)},
		{"refusals", fmt.Sprintf("%d mismatch, %d in progress, %d unknown, %d unavailable, %d too old",
			st.Mismatches, st.InProgressRefusals, st.UnknownRefusals, st.UnavailableRefusals, st.TooOldRefusals)},
		{"verdicts", fmt.Sprintf("%d completed, %d failed, %d retryable", st.CompletedVerdicts, st.FailedVerdicts, st.RetryableVerdicts)},
		{"reconciler errors", fmt.Sprint(st.ReconcileErrors)},
		{"discrepancies", fmt.Sprint(st.Discrepancies)},
		{"not recorded", fmt.Sprint(st.Unrecorded)},
		{"swept", fmt.Sprint(st.Swept)},
		{"unknown dropped", fmt.Sprint(st.UnknownDropped)},
		{"damage seen", fmt.Sprint(st.DamageSeen)},
		{"failovers", fmt.Sprintf("%d lost nothing, %d may have lost commits", st.Failovers, st.Restores)},
		{"commit latency", spread(st.CommitLatency)},
		{"retry delay", spread(st.RetryDelay)},
	}...)
}

// spread gives the bounds under which half, nearly all and all of the durations fall.
func spread(h onceward.Histogram) string {
	if h.Count == 0 {
		return "none yet"
	}
	bound := func(percent uint64) string {
		last := time.Duration(0)
		for i, n := range h.Counts {
			last = h.Bounds[i]
			if n*100 >= h.Count*percent {
				return "within " + human.Span(last)
			}
		}
		return "over " + human.Span(last)
	}
	return fmt.Sprintf("median %s, 99th percentile %s, longest %s", bound(50), bound(99), bound(100))
}
