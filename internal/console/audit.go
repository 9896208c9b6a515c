package console

import (
	"cmp"
	"context"
	"net/url"
	"strings"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/operator"
)

type auditPage struct {
	Filters url.Values
	Entries []onceward.AuditEntry
	Damaged int
	Pager   pager
	Problem error
}

// Actions is the choices of the filter.
func (*auditPage) Actions() []string { return driver.AuditActions() }

// Name is an action in words.
func (*auditPage) Name(action string) string { return strings.ReplaceAll(action, "_", " ") }

func (v *visit) audit() error {
	p := &auditPage{Filters: url.Values{}}
	for _, name := range []string{"action", "scope", "key", "since", "until"} {
		p.Filters.Set(name, v.query.Get(name))
	}
	filter := onceward.AuditFilter{
		Action: onceward.AuditAction(v.query.Get("action")), Scope: typedName(v.query.Get("scope")), Key: typedName(v.query.Get("key")),
		NewestFirst: true, After: v.query.Get("after"),
	}
	var sinceErr, untilErr error
	filter.Since, sinceErr = typedTime("Since", v.query.Get("since"))
	filter.Until, untilErr = typedTime("Until", v.query.Get("until"))
	p.Problem = cmp.Or(sinceErr, untilErr)
	if p.Problem == nil {
		p.Problem = v.listAudit(p, filter)
	}
	return render(v, statusOf(p.Problem), "audit", "Audit", p)
}

func (v *visit) listAudit(p *auditPage, filter onceward.AuditFilter) error {
	err := v.use(Reading, func(ctx context.Context, t operator.Target) error {
		in := operator.AuditListing{Filter: filter, Limit: pageRows + 1}
		return operator.Audit.Stream(ctx, t, in, operator.Sink[operator.AuditItem]{Item: func(item operator.AuditItem) error {
			if item.Damage != nil {
				p.Damaged++
			} else {
				p.Entries = append(p.Entries, item.Entry)
			}
			return nil
		}})
	})
	if filter.After != "" {
		p.Pager.First = link("audit", p.Filters)
	}
	if len(p.Entries) > pageRows {
		p.Entries = p.Entries[:pageRows]
		p.Pager.Next = link("audit", p.Filters, "after", p.Entries[len(p.Entries)-1].ID)
	}
	return err
}
