package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward/internal/operator"
)

type healthJSON struct {
	Healthy bool   `json:"healthy"`
	Error   string `json:"error,omitzero"`
}

func (a *app) healthCommand() *cobra.Command {
	var monitor string
	limit := 5 * time.Second
	cmd := &cobra.Command{
		Use:   "health [--monitor-listen ADDR]",
		Short: "Ask a running proxy or service whether it takes new work",
		Long: `Ask a running proxy or service whether it takes new work. The exit status is 0 if
it does and 1 if not, as a container's health check needs.

It asks /healthz at the proxy's --monitor-listen, which may also come from
ONCEWARD_MONITOR_LISTEN. Without that, it asks the admin socket beside --db. It
never opens the store, so a service that is not running is not healthy.`,
		RunE: func(cmd *cobra.Command, _ []string) error {
			flag := cmd.Flag("monitor-listen")
			if !cmd.Flags().Changed("db") { // the command line wins
				if err := setFromEnvironment(flag); err != nil {
					return err
				}
			}
			ctx, cancel := context.WithTimeout(cmd.Context(), limit)
			defer cancel()
			var err error
			if flag.Changed {
				err = askMonitor(ctx, monitor)
			} else {
				err = a.askSocket(ctx, cmd)
			}
			if errors.Is(err, context.DeadlineExceeded) {
				err = fmt.Errorf("there was no answer within %v", limit)
			}
			if err == nil {
				report(a, cmd, healthJSON{Healthy: true}, "ok")
			} else if !errors.As(err, new(usageError)) {
				report(a, cmd, healthJSON{Error: explain(err)})
			}
			return err
		},
	}
	cmd.Flags().StringVar(&monitor, "monitor-listen", "", "the `ADDR` on which the proxy serves /healthz (default $ONCEWARD_MONITOR_LISTEN)")
	cmd.Flags().Var(spanFlag{to: &limit}, "wait", "wait `D` for the answer")
	return cmd
}

// askMonitor takes the address as the proxy does, so that both can read one variable.
func askMonitor(ctx context.Context, listen string) error {
	if err := checkListen("monitor-listen", listen); err != nil {
		return err
	}
	host, port, _ := net.SplitHostPort(listen)
	if host == "" || net.ParseIP(host).IsUnspecified() {
		host = "127.0.0.1" // Go listens on both families for any of these
	}
	address := url.URL{Scheme: "http", Host: net.JoinHostPort(host, port), Path: "/healthz"}
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, address.String(), nil)
	if err != nil {
		return usagef("--monitor-listen: %w", err)
	}
	// A bare transport follows no redirect, and ignores HTTP_PROXY.
	resp, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(req)
	if err != nil {
		return fmt.Errorf("the proxy does not answer: %w", err)
	}
	defer resp.Body.Close()
	const longestReason = 1024
	body, err := io.ReadAll(io.LimitReader(resp.Body, longestReason))
	switch answer := strings.TrimSpace(string(body)); {
	case err != nil:
		return fmt.Errorf("the proxy's answer was cut off: %w", err)
	case resp.StatusCode == http.StatusServiceUnavailable:
		return fmt.Errorf("the proxy takes no new work: %s", answer)
	case resp.StatusCode != http.StatusOK || answer != "ok":
		return fmt.Errorf("%s answered %d, and not as a proxy does; give the proxy's --monitor-listen", &address, resp.StatusCode)
	}
	return nil
}

func (a *app) askSocket(ctx context.Context, cmd *cobra.Command) error {
	db, err := a.database(cmd)
	if err != nil {
		return fmt.Errorf("%w; or give the proxy's --monitor-listen", err)
	}
	if server.MatchString(db) {
		return usagef("a database does not show whether one of its proxies is well; give that proxy's --monitor-listen")
	}
	service, err := operator.Dial(ctx, db)
	if err != nil {
		return err
	}
	_, err = operator.Health.Call(ctx, service, operator.None{})
	return err
}
