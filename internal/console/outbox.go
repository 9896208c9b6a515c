package console

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"strconv"

	"github.com/onceward/onceward/internal/operator"
	"github.com/onceward/onceward/outbox"
)

type outboxPage struct {
	Filters  url.Values
	Tabs     []tab
	Messages []message
	Damaged  int
	Pager    pager
	Notice   string
	// Link is the address of the list. Absent means that this kind of store has no outbox.
	Link   string
	Absent bool
	// Dropping means that the page asks whether to drop its messages, and Revealed that it shows their bodies.
	Dropping, Revealed bool
}

type message struct{ outbox.Pending }

// State is parked, pending, or queued behind another message.
func (m message) State() string {
	switch {
	case m.Parked:
		return "parked"
	case m.NextAttempt.IsZero():
		return "queued"
	}
	return "pending"
}

// Link leads to the message with its body.
func (m message) Link() string { return link("outbox", nil, "id", m.ID) }

// Shown is the body.
func (m message) Shown() body { return bodyOf(m.Body) }

// errEnough ends a listing that has filled its page.
var errEnough = errors.New("the page is full")

func (v *visit) outboxPage() (*outboxPage, outbox.Filter) {
	filters := url.Values{"topic": {v.query.Get("topic")}, "key": {v.query.Get("key")}, "parked": {v.query.Get("parked")}}
	f := outbox.Filter{Topic: typedName(filters.Get("topic")), Key: typedName(filters.Get("key")), Parked: filters.Get("parked") != ""}
	return &outboxPage{Filters: filters, Link: link("outbox", filters), Tabs: []tab{
		{"all", link("outbox", filters, "parked", ""), !f.Parked}, {"parked", link("outbox", filters, "parked", "1"), f.Parked},
	}}, f
}

func (v *visit) outbox() error {
	n, err := pageNumber(v.query)
	if err != nil {
		return err
	}
	p, filter := v.outboxPage()
	if v.query.Has("id") {
		filter.IDs, p.Revealed = []string{v.query.Get("id")}, true
	}
	if n, err := strconv.Atoi(v.query.Get("retried")); err == nil {
		p.Notice = "The relay will retry " + counted(n, "message") + "."
	}
	if n, err := strconv.Atoi(v.query.Get("dropped")); err == nil {
		p.Notice = "Dropped " + counted(n, "message") + "."
	}
	more, err := v.listMessages(p, filter, (n-1)*pageRows)
	p.Absent = errors.Is(err, errors.ErrUnsupported)
	if err != nil && !p.Absent {
		return err
	}
	p.Pager = numberedPages("outbox", p.Filters, n, more)
	return render(v, http.StatusOK, "outbox", "Outbox", p)
}

func (v *visit) listMessages(p *outboxPage, filter outbox.Filter, skip int) (more bool, err error) {
	err = v.use(Reading, func(ctx context.Context, t operator.Target) error {
		in := operator.MessageListing{Filter: filter, Brief: !p.Revealed}
		return operator.ListMessages.Stream(ctx, t, in, operator.Sink[operator.MessageEntry]{Item: func(e operator.MessageEntry) error {
			switch {
			case e.Damage != nil:
				p.Damaged++
			case skip > 0:
				skip--
			case len(p.Messages) == pageRows:
				return errEnough
			default:
				p.Messages = append(p.Messages, message{e.Message})
			}
			return nil
		}})
	})
	if errors.Is(err, errEnough) {
		return true, nil
	}
	return false, err
}

func (v *visit) changeMessages() error {
	fields, err := v.form()
	if err != nil {
		return err
	}
	p, listed := v.outboxPage()
	action, filter := fields.Get("do"), outbox.Filter{IDs: fields["id"]}
	switch {
	case action == "retry-parked":
		filter = outbox.Filter{Topic: listed.Topic, Key: listed.Key, Parked: true}
	case len(filter.IDs) == 0: // a filter without IDs would pick every message
		return badInput("no message is ticked; go back, and tick those that you mean")
	case len(filter.IDs) > pageRows:
		return badInput("%s are named, and the limit is %d", counted(len(filter.IDs), "message"), pageRows)
	}
	op, counter := operator.RetryMessages, "retried"
	switch action {
	case "retry", "retry-parked":
	case "drop":
		op, counter = operator.DropMessages, "dropped"
	case "ask-drop":
		p.Dropping = true
		if _, err := v.listMessages(p, filter, 0); err != nil {
			return err
		}
		return render(v, http.StatusOK, "outbox", "Outbox", p)
	default:
		return badInput("say whether to retry or to drop")
	}
	n, err := call(v, Writing, op, filter)
	if err != nil {
		return err
	}
	return v.redirect(link("outbox", p.Filters, counter, strconv.Itoa(n)))
}
