package onceui_test

import (
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/onceui"
)

func TestInChromium(t *testing.T) {
	t.Parallel()
	chromium := startBrowser(t)
	store := openStore(t)
	mux := http.NewServeMux()
	mux.Handle("/writer/", consoleFor(t, store, onceui.Write))
	mux.Handle("/reader/", consoleFor(t, store, onceui.Read))
	server := httptest.NewServer(mux)
	defer server.Close()

	run := func(name string, test func(*testing.T, browser)) {
		t.Run(name, func(t *testing.T) {
			b := browser{t, chromium.session}
			b.errors()
			test(t, b)
		})
	}
	get := func(t *testing.T, key string) *onceward.Record {
		rec, err := store.Get(t.Context(), "acme", key)
		require.NoError(t, err)
		return rec
	}
	unknown := func(t *testing.T, key, kind string) *onceward.Record {
		_, err := pay(store, key, kind, errTimeout)
		require.ErrorIs(t, err, onceward.ErrOutcomeUnknown)
		return get(t, key)
	}

	run("one record is found and resolved by keyboard", func(t *testing.T, b browser) {
		rec := unknown(t, "order-7", "payment")
		b.open(server.URL + "/writer/")
		b.sees("1 record needs you")
		b.press("/", "order-7", enter)
		b.call(http.MethodPost, b.find("//a[@class='key']")+"/value", map[string]string{"text": enter}, nil)
		b.sees(rec.OperationID)
		b.fill("as", space)
		b.press(tab, tab, tab, `"pay_7"`, tab, "the bank has it", enter)
		b.sees("It will get this response")
		b.fill("do", enter)
		b.sees("The verdict is recorded")

		value, err := pay(store, "order-7", "payment", nil)
		require.NoError(t, err)
		assert.Equal(t, "pay_7", value)
		for entry, err := range store.Audit(t.Context(), onceward.AuditFilter{}) {
			require.NoError(t, err)
			assert.Equal(t, []string{"maria", "console:maria", "the bank has it"}, []string{entry.By, entry.Identity, entry.Reason})
		}
		assert.Empty(t, b.errors())
	})

	run("a batch is resolved by an export", func(t *testing.T, b browser) {
		paid := unknown(t, "paid", "refund")
		unknown(t, "unsent", "refund")
		unknown(t, "overtaken", "refund")
		export := filepath.Join(t.TempDir(), "refunds.csv")
		require.NoError(t, os.WriteFile(export, []byte("id\r\n"+paid.OperationID+"\r\n"), 0o600))

		b.open(server.URL + "/writer/")
		b.click("Resolve")
		b.click("It did not happen; let it run again")
		b.fill("reason", "not in the export")
		b.click("Those missing from the export")
		b.fill("export", export)
		b.click("Preview")
		b.sees("2 records would be resolved")
		_, err := store.Resolve(t.Context(), onceward.Resolution{Scope: "acme", Key: "overtaken", Verdict: onceward.Verdict{State: onceward.StateFailed, Reason: "x"}})
		require.NoError(t, err)
		b.click("Resolve 2 records")
		b.sees("Resolved 1 record as retryable")
		b.find("//tr[contains(., 'overtaken') and contains(., 'it is already failed')]")
		assert.Equal(t, onceward.StateRetryable, get(t, "unsent").State)
		assert.Equal(t, onceward.StateUnknown, get(t, "paid").State)
		assert.Empty(t, b.errors())
	})

	run("a reader can look and change nothing", func(t *testing.T, b browser) {
		unknown(t, "order-8", "payment")
		b.open(server.URL + "/reader/record?scope=acme&key=order-8")
		b.sees("Your access is read-only")
		assert.Zero(t, evaluate[int](b, "document.forms.length"))

		// This is the form of a user whose access ended after it was shown.
		b.open(server.URL + "/writer/record?scope=acme&key=order-8")
		evaluate[string](b, `(f => f.action = f.action.replace("/writer/", "/reader/"))(document.forms[0])`)
		b.click("It did not happen; let it run again")
		b.fill("reason", "x"+enter)
		b.sees("read-only, so nothing was changed")
		assert.Equal(t, onceward.StateUnknown, get(t, "order-8").State)
	})

	run("a key of <script> stays text, also on a phone", func(t *testing.T, b browser) {
		const key = `<script>document.write(1)</script>`
		unknown(t, key, "payment")
		b.call(http.MethodPost, "/goog/cdp/execute", map[string]any{"cmd": "Emulation.setDeviceMetricsOverride", "params": map[string]any{
			"width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": false,
		}}, nil)
		staysText := func() {
			t.Helper()
			b.sees(key)
			assert.Equal(t, 1, evaluate[int](b, "document.scripts.length"), "the console's own")
			assert.LessOrEqual(t, evaluate[int](b, "document.documentElement.scrollWidth"), 360)
		}
		b.open(server.URL + "/writer/records")
		b.fill("q", key+enter)
		b.sees("with this key")
		staysText()
		b.click(key)
		b.click("It did not happen, and must not")
		staysText()
		b.fill("reason", key+enter)
		b.click("Confirm")
		b.sees("The verdict is recorded")
		b.click("Audit trail")
		b.sees("Who changed what")
		staysText()
		assert.Equal(t, key, get(t, key).Reason)
		assert.Empty(t, b.errors())
	})
}
