package onceui_test

import (
	"bufio"
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/internal/testing/pgtest"
)

// browser drives Chromium by the few calls of WebDriver that the tests need.
type browser struct {
	*testing.T
	session string
}

// WebDriver's codes for keys.
const (
	tab   = "\ue004"
	enter = "\ue007"
	space = "\ue00d"
)

// patience is how long a page has to show something, on a busy machine.
const patience = 30 * time.Second

func startBrowser(t *testing.T) browser {
	chromium, err := exec.LookPath("chromium")
	if err != nil {
		pgtest.Unavailable(t, err)
	}
	driver := exec.Command("chromedriver", "--port=0")
	output, err := driver.StdoutPipe()
	require.NoError(t, err)
	if err := driver.Start(); err != nil {
		pgtest.Unavailable(t, err)
	}
	t.Cleanup(func() {
		_ = driver.Process.Kill()
		_ = driver.Wait() // reports the kill
	})
	b := browser{T: t}
	started := regexp.MustCompile(`started successfully on port (\d+)`)
	for lines := bufio.NewScanner(output); b.session == "" && lines.Scan(); {
		if m := started.FindStringSubmatch(lines.Text()); m != nil {
			b.session = "http://127.0.0.1:" + m[1] + "/session"
		}
	}
	require.NotEmpty(t, b.session, "chromedriver did not start")

	args := []string{
		"--headless", "--disable-gpu", "--disable-dev-shm-usage", "--no-first-run", "--window-size=1024,768", "--user-data-dir=" + t.TempDir(),
		// These save it from starting processes and redrawing for each page.
		"--disable-extensions", "--disable-smooth-scrolling", "--disable-site-isolation-trials", "--in-process-gpu",
		"--disable-features=BackForwardCache,RenderDocument,SpareRendererForSitePerProcess,WebUIOmniboxPopup,WebUIOmniboxAimPopup,Translate",
		// These keep it off the network.
		"--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic", "--no-proxy-server",
		"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
	}
	if os.Geteuid() == 0 {
		args = append(args, "--no-sandbox") // Chromium does not start as root without it
	}
	type object = map[string]any
	var created struct{ SessionID string }
	b.call(http.MethodPost, "", object{"capabilities": object{"alwaysMatch": object{
		"goog:chromeOptions": object{"binary": chromium, "args": args},
		"goog:loggingPrefs":  object{"browser": "SEVERE"},
		"timeouts":           object{"implicit": patience.Milliseconds()},
	}}}, &created)
	b.session += "/" + created.SessionID
	t.Cleanup(func() { b.call(http.MethodDelete, "", struct{}{}, nil) })
	return b
}

// call decodes the answer's value into result, unless that is nil.
func (b browser) call(method, path string, params, result any) {
	b.Helper()
	body, err := json.Marshal(params)
	require.NoError(b, err)
	req, err := http.NewRequest(method, b.session+path, bytes.NewReader(body))
	require.NoError(b, err)
	resp, err := http.DefaultClient.Do(req)
	require.NoError(b, err)
	defer resp.Body.Close()
	answer, err := io.ReadAll(resp.Body)
	require.NoError(b, err)
	require.Equal(b, http.StatusOK, resp.StatusCode, "%s %s: %.300s", path, body, answer)
	require.NoError(b, json.Unmarshal(answer, &struct{ Value any }{result}))
}

func (b browser) open(url string) {
	b.call(http.MethodPost, "/url", map[string]string{"url": url}, nil)
}

// find waits for an element that an XPath picks, and returns its path in the session.
func (b browser) find(xpath string) string {
	b.Helper()
	var element map[string]string
	b.call(http.MethodPost, "/element", map[string]string{"using": "xpath", "value": xpath}, &element)
	return "/element/" + element["element-6066-11e4-a52e-4f735466cecf"]
}

// sees waits for text, which has no apostrophe.
func (b browser) sees(text string) {
	b.Helper()
	b.find("//main[contains(normalize-space(), '" + text + "')]")
}

// click takes the start of the text of a link, button or label.
func (b browser) click(text string) {
	b.Helper()
	b.call(http.MethodPost, b.find("//main//*[self::a or self::button or self::label][starts-with(normalize-space(), '"+text+"')]")+"/click", struct{}{}, nil)
}

// fill types into the field with a name. For a file, the text is its path.
func (b browser) fill(name, text string) {
	b.Helper()
	b.call(http.MethodPost, b.find("//*[@name='"+name+"']")+"/value", map[string]string{"text": text}, nil)
}

// press sends keys to whatever has the focus.
func (b browser) press(keys ...string) {
	b.Helper()
	var actions []map[string]string
	for _, key := range strings.Join(keys, "") {
		actions = append(actions, map[string]string{"type": "keyDown", "value": string(key)}, map[string]string{"type": "keyUp", "value": string(key)})
	}
	b.call(http.MethodPost, "/actions", map[string]any{"actions": []any{map[string]any{"type": "key", "id": "keyboard", "actions": actions}}}, nil)
}

func evaluate[T any](b browser, expression string) (result T) {
	b.Helper()
	b.call(http.MethodPost, "/execute/sync", map[string]any{"script": "return " + expression, "args": []any{}}, &result)
	return result
}

// errors returns what pages have logged since the last call, such as breaches of their policy.
func (b browser) errors() (messages []struct{ Message string }) {
	b.call(http.MethodPost, "/se/log", map[string]string{"type": "browser"}, &messages)
	return messages
}
