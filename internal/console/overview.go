package console

import (
	"context"
	"fmt"
	"net/http"
	"time"

	"github.com/onceward/onceward/internal/human"
	"github.com/onceward/onceward/internal/operator"
)

type overviewPage struct {
	*operator.Survey
	// Live means that the counters are a running service's.
	Live     bool
	Backlogs []backlog
	Alerts   []string

	Traffic, Commits, Retries *plot
	Disk                      disk
}

// backlog is one kind of work that needs an operator.
type backlog struct {
	*operator.Backlog
	State, Meaning string
}

// Link leads to the records of a group, or straight to its only one.
func (b backlog) Link(g operator.Group) string {
	if g.Count == 1 {
		return recordLink(g.Oldest.Scope, g.Oldest.Key)
	}
	return link("records", nil, "state", b.State, "group", g.ID())
}

// Resolve leads to a verdict on a group, if that can take one.
func (b backlog) Resolve(g operator.Group) string {
	switch {
	case b.State != "unknown":
		return ""
	case g.Count == 1:
		return b.Link(g)
	}
	return link("batch", nil, "group", g.ID())
}

// Waiting counts the records that need an operator.
func (p *overviewPage) Waiting() int { return p.Unknown.Count + p.Overdue.Count + p.Unfinished.Count }

// Encryption says whether the store is encrypted, and under which keys.
func (p *overviewPage) Encryption() string { return operator.DescribeEncryption(p.Stats.Encryption) }

// Calm means that nothing at all needs an operator.
func (p *overviewPage) Calm() bool {
	return p.Waiting() == 0 && p.Stats.ParkedMessages == 0 && len(p.Alerts) == 0
}

func (v *visit) overview() error {
	p := &overviewPage{Live: v.sample(v.r.Context())}
	err := v.use(Reading, func(ctx context.Context, t operator.Target) error {
		survey, err := operator.Overview.Call(ctx, t, operator.None{})
		p.Survey = &survey
		return err
	})
	if err != nil {
		return err
	}
	p.Backlogs = []backlog{
		{&p.Unknown, "unknown", "The effect may have happened. Retries are refused until somebody says."},
		{&p.Overdue, "overdue", "Still running, past its time limit. Retries are told that it is in progress."},
		{&p.Unfinished, "unfinished", "Made progress, and has not finished. It waits for a retry, and never expires."},
	}
	p.Alerts = alerts(p.Survey)
	if p.Live {
		p.Disk = diskOf(&p.Stats) // the quota is an option of the service, and is not stored
		p.Traffic = v.traffic.plot(operator.TrafficOf(&p.Stats))
		p.Commits = histogramPlot(&p.Stats.CommitLatency)
		p.Retries = histogramPlot(&p.Stats.RetryDelay)
		p.Retries.markRetention(&p.Stats.RetryDelay, p.Retention)
		if p.Disk.Percent >= nearlyFull {
			p.Alerts = append(p.Alerts, fmt.Sprintf("The store has used %.0f%% of its quota, at which it refuses new keys. Raise MaxBytes, shorten the retention or purge.", p.Disk.Percent))
		}
	}
	return render(v, http.StatusOK, "overview", "Overview", p)
}

// nearlyFull is the percentage of the quota that is worth an alert.
const nearlyFull = 85

// restoreAlertFor is how long a restore is worth an alert. Most retries have come by then.
const restoreAlertFor = 24 * time.Hour

func alerts(s *operator.Survey) (all []string) {
	if s.Gap != nil {
		all = append(all, fmt.Sprintf("The store serves replays and starts no work, because %v. See “onceward restore --help”.", s.Gap))
	}
	if at := s.Stats.RestoredAt; time.Since(at) < restoreAlertFor {
		all = append(all, fmt.Sprintf("After a restore or a failover, the store may have forgotten work that ran before %s. "+
			"A retry of such work can run again, unless it says its age. The audit has the cause.", human.Moment(at)))
	}
	if s.Unhealthy != nil {
		all = append(all, "The store is not healthy. "+sentence(s.Unhealthy))
	}
	if s.Damaged > 0 || s.Stats.DamageSeen > 0 {
		all = append(all, "The store has met damaged data. Run “onceward check”.")
	}
	if n := s.Stats.Discrepancies; n > 0 {
		all = append(all, fmt.Sprintf("%s ended against a verdict or a later attempt. Each may be a duplicated effect; the service's log names them.",
			human.Counted(int64(n), "attempt")))
	}
	return all
}
