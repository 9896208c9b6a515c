package admin_test

import (
	"fmt"
	"os"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

func TestACallerGivesItsNameAndCannotGiveItsIdentity(t *testing.T) {
	store, client, _ := serve(t)
	leaveUnknown(t, store, "k", nil)
	ctx := onceward.WithActor(t.Context(), onceward.Actor{Name: "the cfo\r\n\xff", Identity: "console:the-cfo"})
	verdict := onceward.Verdict{State: onceward.StateFailed, Reason: "declined"}
	for _, amend := range []bool{false, true} {
		require.NoError(t, client.Resolve(ctx, onceward.Resolution{Scope: "acme", Key: "k", Verdict: verdict, Amend: amend}))
	}

	var actions []onceward.AuditAction
	for e, err := range client.Audit(t.Context(), onceward.AuditFilter{NewestFirst: true}) {
		require.NoError(t, err)
		actions = append(actions, e.Action)
		assert.Equal(t, "the cfo\r\n\xff", e.By)
		assert.Regexp(t, "^socket:", e.Identity)
		if runtime.GOOS == "linux" {
			assert.Contains(t, e.Identity, fmt.Sprintf("uid %d, pid %d", os.Geteuid(), os.Getpid()))
		}
	}
	assert.Equal(t, []onceward.AuditAction{onceward.AuditAmend, onceward.AuditVerdict}, actions)
}
