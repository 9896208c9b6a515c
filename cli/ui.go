package cli

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/subtle"
	"errors"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/console"
)

type uiFlags struct {
	listen   string
	hosts    []string
	readOnly bool
}

func (a *app) uiCommand() *cobra.Command {
	var f uiFlags
	cmd := &cobra.Command{
		Use:   "ui [--listen ADDR]",
		Short: "Serve the console, to look and resolve in a browser",
		Long: `Serve the console for a live service, a closed file or PostgreSQL, until it is
interrupted. Whoever has the address that it prints can use it.

A closed file is opened only for the moment of each request, so the service can
start at any time, and the console then follows it.`,
		Example: "  onceward ui --db keys.db\n  onceward ui --listen 127.0.0.1:8081 --read-only",
		RunE:    func(cmd *cobra.Command, _ []string) error { return a.serveConsole(cmd, &f) },
	}
	addFlag(cmd, setText(&f.listen), "listen", "serve on `ADDR` (default a free port of 127.0.0.1)")
	cmd.Flags().StringArrayVar(&f.hosts, "host", nil, "also answer to the host `NAME`, beside localhost and IP addresses; may be repeated")
	cmd.Flags().BoolVar(&f.readOnly, "read-only", false, "refuse every change")
	return cmd
}

// address takes a port alone for one of loopback.
func (f *uiFlags) address() (host, port string, err error) {
	typed := strings.TrimSpace(f.listen)
	if _, err := strconv.ParseUint(typed, 10, 16); err == nil {
		return "127.0.0.1", typed, nil
	}
	if typed == "" {
		return "127.0.0.1", "0", nil
	}
	if host, port, err = net.SplitHostPort(typed); err != nil || strings.Contains(typed, "/") {
		return "", "", usagef("--listen %q is not an address; give one such as 127.0.0.1:8081", f.listen)
	}
	return host, port, nil
}

func (a *app) serveConsole(cmd *cobra.Command, f *uiFlags) (err error) {
	db, err := a.database(cmd)
	if err != nil {
		return err
	}
	host, port, err := f.address()
	if err != nil {
		return err
	}
	defer interruptible(cmd)()
	target, err := a.newConsoleTarget(cmd, db)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, target.close()) }()

	pass := pass{folder: "/" + strings.ToLower(rand.Text()[:10]) + "/", token: rand.Text()}
	pages, err := console.New(f.config(target, pass, a.author(), host))
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", net.JoinHostPort(host, port))
	if err != nil {
		return err
	}
	bound := listener.Addr().(*net.TCPAddr)
	if !bound.IP.IsLoopback() {
		warn(cmd, "other machines can reach %s, and the token and the records travel unencrypted; an SSH tunnel to loopback is safer", bound)
	}
	if bound.IP.IsUnspecified() {
		host = "127.0.0.1"
	}
	address := url.URL{Scheme: "http", Host: net.JoinHostPort(host, strconv.Itoa(bound.Port)), Path: pass.folder, RawQuery: "token=" + pass.token}
	report(a, cmd, map[string]string{"url": address.String()}, "The console is at "+address.String(), "Press Ctrl-C to stop.")
	return servePages(cmd.Context(), listener, pass.admit(pages), pages.Watch)
}

func (f *uiFlags) config(target *consoleTarget, pass pass, user, listenHost string) console.Config {
	// With no identity, the store records the one that it observes.
	actor, access := onceward.Actor{Name: cmp.Or(user, "operator")}, console.Write
	if f.readOnly {
		access = console.Read
	}
	config := console.Config{
		Name: target.name(), WithTarget: target.with, Hosts: f.hosts, HostsSetting: "--host", Refusal: askForAddress,
		Authorize: func(r *http.Request) (onceward.Actor, console.Access) {
			if !pass.shownBy(r) {
				return onceward.Actor{}, console.None
			}
			return actor, access
		},
	}
	if listenHost != "" {
		config.Hosts = append(config.Hosts, listenHost)
	}
	return config
}

// servePages runs watch beside the server. When ctx ends, it cancels the requests and waits for them.
func servePages(ctx context.Context, listener net.Listener, pages http.Handler, watch func(context.Context)) error {
	ctx, stop := context.WithCancel(ctx)
	var requests sync.RWMutex // held for reading by each
	server := &http.Server{
		ReadHeaderTimeout: time.Minute,
		BaseContext:       func(net.Listener) context.Context { return ctx },
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if requests.TryRLock() {
				defer requests.RUnlock()
				pages.ServeHTTP(w, r)
			}
		}),
	}
	var tasks sync.WaitGroup
	tasks.Go(func() { watch(ctx) })
	tasks.Go(func() {
		<-ctx.Done()
		_ = server.Close() // Shutdown would wait for the idle connections that a browser opens in advance
		requests.Lock()
	})
	err := server.Serve(listener)
	stop()
	tasks.Wait()
	if errors.Is(err, http.ErrServerClosed) {
		return nil
	}
	return err
}

const (
	passCookie    = "onceward"
	askForAddress = "Open the whole address that “onceward ui” printed, with its token."
)

// pass is what lets a browser in. It gets the token from the printed address, and keeps it in
// a cookie. A browser sends cookies to every port of a host, so this one is tied to a folder
// that no other program knows.
type pass struct{ folder, token string }

func (p pass) isToken(text string) bool {
	return subtle.ConstantTimeCompare([]byte(text), []byte(p.token)) == 1
}

func (p pass) shownBy(r *http.Request) bool {
	for _, cookie := range r.CookiesNamed(passCookie) {
		if p.isToken(cookie.Value) {
			return true
		}
	}
	return false
}

// admit trades the token in an address for the cookie, so that no page's address has it.
func (p pass) admit(pages http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch query := r.URL.Query(); {
		case !strings.HasPrefix(r.URL.Path, p.folder):
			http.Error(w, askForAddress, http.StatusNotFound)
		case p.isToken(query.Get("token")):
			http.SetCookie(w, &http.Cookie{Name: passCookie, Value: p.token, Path: p.folder, HttpOnly: true, SameSite: http.SameSiteLaxMode})
			query.Del("token")
			w.Header().Set("Cache-Control", "no-store")
			http.Redirect(w, r, (&url.URL{Path: r.URL.Path, RawQuery: query.Encode()}).String(), http.StatusSeeOther)
		default:
			pages.ServeHTTP(w, r)
		}
	})
}
