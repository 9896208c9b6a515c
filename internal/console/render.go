package console

import (
	"bytes"
	"crypto/sha256"
	"embed"
	"encoding/hex"
	"fmt"
	"html/template"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/onceward/onceward/internal/human"
)

//go:embed assets templates
var files embed.FS

// asset is a file that pages refer to. It tells nothing of the store, so anybody may have it.
type asset struct {
	contentType, version string
	content              []byte
}

var assets = sync.OnceValue(func() map[string]asset {
	all := map[string]asset{}
	for name, contentType := range map[string]string{
		"console.css": "text/css; charset=utf-8", "console.js": "text/javascript; charset=utf-8", "icon.svg": "image/svg+xml",
	} {
		content, _ := files.ReadFile("assets/" + name) // it is embedded
		sum := sha256.Sum256(content)
		all[name] = asset{contentType, hex.EncodeToString(sum[:6]), content}
	}
	return all
})

func (a asset) serve(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", a.contentType)
	if r.URL.Query().Get("v") == a.version {
		w.Header().Set("Cache-Control", "max-age=31536000, immutable")
	}
	_, _ = w.Write(a.content)
}

// templates are parsed on first use, so that other commands do not wait for it.
var templates = sync.OnceValue(func() *template.Template {
	return template.Must(template.New("").Funcs(template.FuncMap{
		"asset":    func(name string) string { return name + "?v=" + assets()[name].version },
		"word":     human.Word,
		"prose":    human.Prose,
		"lines":    lines,
		"sentence": sentence,
		"number":   number[int],
		"number64": number[int64],
		"counted":  counted,
		"span":     human.Span,
		"size":     human.Size,
		"moment":   func(t time.Time) string { return t.Local().Format("2006-01-02 15:04:05 MST") },
		"iso":      func(t time.Time) string { return t.UTC().Format(time.RFC3339) },
		"ago":      ago,
		"zone":     func() string { return time.Now().Format("MST") },
		"recordAt": recordLink,
	}).ParseFS(files, "templates/*.html"))
})

// frame is what every page has around its content.
type frame[T any] struct {
	Page, Title       string
	Store, User       string
	CanRead, CanWrite bool
	Content           T
}

// render writes a whole page or, with an error, nothing.
func render[T any](v *visit, status int, page, title string, content T) error {
	f := frame[T]{Page: page, Title: title, Content: content}
	if v.access != None {
		f.Store, f.User, f.CanRead, f.CanWrite = v.config.Name, v.actor.Name, true, v.access == Write
	}
	var html bytes.Buffer
	if err := templates().ExecuteTemplate(&html, page+".html", f); err != nil {
		return refusal{http.StatusInternalServerError, "the page cannot be drawn: " + err.Error()}
	}
	v.w.Header().Set("Content-Type", "text/html; charset=utf-8")
	v.w.WriteHeader(status)
	_, _ = html.WriteTo(v.w) // fails only if the visitor has gone
	return nil
}

// link returns a page's address, with pairs of names and values. Those with no value are left out.
func link(page string, query url.Values, pairs ...string) string {
	all := url.Values{}
	for name, values := range query {
		all[name] = values
	}
	for i := 0; i < len(pairs); i += 2 {
		all.Set(pairs[i], pairs[i+1])
	}
	for name := range all {
		if all.Get(name) == "" {
			all.Del(name)
		}
	}
	if len(all) == 0 {
		return page
	}
	return page + "?" + all.Encode()
}

func recordLink(scope, key string) string { return link("record", nil, "scope", scope, "key", key) }

// lines is human.Prose that keeps line ends and tabs.
func lines(text string) string {
	var b strings.Builder
	for text = strings.ReplaceAll(text, "\r\n", "\n"); ; {
		end := strings.IndexAny(text, "\n\t")
		if end < 0 {
			return b.String() + human.Prose(text)
		}
		b.WriteString(human.Prose(text[:end]) + text[end:end+1])
		text = text[end+1:]
	}
}

// sentence gives an error's text a capital and a full stop, and takes the library's name off it.
func sentence(err error) string {
	text := human.Prose(strings.Replace(err.Error(), "onceward: ", "", 1))
	first, size := utf8.DecodeRuneInString(text)
	text = string(unicode.ToUpper(first)) + text[size:]
	if strings.HasSuffix(text, ".") || strings.HasSuffix(text, "?") {
		return text
	}
	return text + "."
}

// number groups the digits of a count.
func number[N int | int64 | uint64](n N) string {
	digits := fmt.Sprint(n)
	for i := len(digits) - 3; i > 0; i -= 3 {
		digits = digits[:i] + "," + digits[i:]
	}
	return digits
}

func counted(n int, noun string) string {
	return strings.Replace(human.Counted(n, noun), strconv.Itoa(n), number(n), 1)
}

func ago(t time.Time) string {
	switch d := time.Since(t).Round(time.Second); {
	case d < 0:
		return "in " + human.Span(-d)
	case d == 0:
		return "just now"
	default:
		return human.Span(d) + " ago"
	}
}
