package frameworks

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gin-gonic/gin"
	"github.com/go-chi/chi/v5"
	"github.com/labstack/echo/v5"
	"github.com/labstack/echo/v5/middleware"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/examples/frameworks/chiguard"
	"github.com/onceward/onceward/examples/frameworks/echoguard"
	"github.com/onceward/onceward/examples/frameworks/ginguard"
	"github.com/onceward/onceward/oncehttp"
)

type guardFunc = func(http.Handler) http.Handler

var errBank = errors.New("the bank hung up")

// apps has the same service in each framework's idiom. The handler calls work,
// which returns what to do, and 401 is for a request with no Authorization.
var apps = map[string]func(guard guardFunc, work func(*http.Request) string) http.Handler{
	"chi": func(guard guardFunc, work func(*http.Request) string) http.Handler {
		authenticate := func(next http.Handler) http.Handler {
			return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if r.Header.Get("Authorization") == "" {
					w.WriteHeader(http.StatusUnauthorized)
					return
				}
				next.ServeHTTP(w, r)
			})
		}
		return chiguard.Router(authenticate, guard, func(w http.ResponseWriter, r *http.Request) {
			switch work(r) {
			case "create":
				w.Header().Set("Content-Type", "application/json")
				w.WriteHeader(http.StatusCreated)
				fmt.Fprintf(w, `{"shop":%q}`, chi.URLParam(r, "shop"))
			case "decline":
				http.Error(w, "Payment Required", http.StatusPaymentRequired)
			case "fail":
				oncehttp.SetCause(r.Context(), errBank)
				http.Error(w, "Internal Server Error", http.StatusInternalServerError)
			case "status":
				w.WriteHeader(http.StatusAccepted)
			case "stream":
				stream(w)
			}
		})
	},
	"gin": func(guard guardFunc, work func(*http.Request) string) http.Handler {
		gin.SetMode(gin.TestMode)
		gin.DefaultErrorWriter = io.Discard
		authenticate := func(c *gin.Context) {
			if c.GetHeader("Authorization") == "" {
				c.AbortWithStatus(http.StatusUnauthorized)
			}
		}
		return ginguard.Router(authenticate, guard, func(c *gin.Context) {
			switch work(c.Request) {
			case "create":
				c.JSON(http.StatusCreated, gin.H{"shop": c.Param("shop")})
			case "decline":
				c.Status(http.StatusPaymentRequired)
				_ = c.Error(errors.New("declined"))
			case "fail":
				_ = c.Error(errBank)
			case "status":
				c.Status(http.StatusAccepted)
			case "stream":
				c.Stream(func(io.Writer) bool { stream(c.Writer); return false })
			}
		})
	},
	"echo": func(guard guardFunc, work func(*http.Request) string) http.Handler {
		authenticate := func(next echo.HandlerFunc) echo.HandlerFunc {
			return func(c *echo.Context) error {
				if c.Request().Header.Get("Authorization") == "" {
					return echo.ErrUnauthorized
				}
				return next(c)
			}
		}
		return echoguard.Router(authenticate, guard, func(c *echo.Context) error {
			switch work(c.Request()) {
			case "create":
				return c.JSON(http.StatusCreated, map[string]string{"shop": c.Param("shop")})
			case "decline":
				return echo.NewHTTPError(http.StatusPaymentRequired, "Payment Required")
			case "fail":
				return errBank
			case "status":
				return c.NoContent(http.StatusAccepted)
			case "stream":
				stream(c.Response())
			}
			return nil
		})
	},
}

func stream(w http.ResponseWriter) {
	_, _ = io.WriteString(w, "one,")
	_ = http.NewResponseController(w).Flush()
	_, _ = io.WriteString(w, "two")
}

type shop struct {
	t      *testing.T
	store  *onceward.Store
	server *httptest.Server
	runs   atomic.Int32
}

// eachApp serves a shop whose handler does what the request's body says.
func eachApp(t *testing.T, timeout time.Duration, test func(*testing.T, *shop)) {
	for name, app := range apps {
		t.Run(name, func(t *testing.T) {
			s := &shop{t: t, store: open(t)}
			guard, err := oncehttp.Middleware(s.store, oncehttp.Options{Scope: oncehttp.SharedScope, Timeout: timeout})
			require.NoError(t, err)
			s.server = httptest.NewServer(app(guard, func(r *http.Request) string {
				s.runs.Add(1)
				what, _ := io.ReadAll(r.Body)
				switch string(what) {
				case "panic":
					panic(errBank)
				case "give up":
					<-r.Context().Done()
				}
				return string(what)
			}))
			defer s.server.Close()
			test(t, s)
		})
	}
}

type reply struct {
	status            int
	contentType, body string
	replayed          bool
}

func (s *shop) post(key, what, credential string) reply {
	req, err := http.NewRequestWithContext(s.t.Context(), http.MethodPost, s.server.URL+"/shops/north/orders", strings.NewReader(what))
	require.NoError(s.t, err)
	req.Header.Set("Authorization", credential)
	if key != "" {
		req.Header.Set("Idempotency-Key", key)
	}
	resp, err := s.server.Client().Do(req)
	require.NoError(s.t, err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	require.NoError(s.t, err)
	return reply{resp.StatusCode, resp.Header.Get("Content-Type"), string(body), resp.Header.Get("Idempotent-Replayed") == "true"}
}

func TestTheRealResponseIsStoredAndTheHandlerRunsOnce(t *testing.T) {
	eachApp(t, 0, func(t *testing.T, s *shop) {
		for what, want := range map[string]reply{
			"create":  {status: 201, contentType: "application/json", body: `{"shop":"north"}`},
			"decline": {status: 402, body: "Payment Required"},
			"status":  {status: 202},
			"stream":  {status: 200, body: "one,two"},
			"nothing": {status: 200},
		} {
			s.runs.Store(0)
			first := s.post(what, what, "me")
			assert.Equal(t, want.status, first.status, what)
			assert.Contains(t, first.contentType, want.contentType, what)
			assert.Contains(t, first.body, want.body, what)
			replay := first
			replay.replayed = true
			assert.Equal(t, replay, s.post(what, what, "me"), what)
			assert.Equal(t, 422, s.post(what, "another", "me").status, what)
			assert.Equal(t, 401, s.post(what, what, "").status, "a replay needs authentication too")
			assert.EqualValues(t, 1, s.runs.Load(), what)

			assert.Equal(t, first, s.post("", what, "me"), "without a key")
			assert.EqualValues(t, 2, s.runs.Load(), what)
		}
	})
}

func TestAnErrorOrAPanicHoldsTheKey(t *testing.T) {
	eachApp(t, 0, func(t *testing.T, s *shop) {
		for _, what := range []string{"fail", "panic"} {
			assert.Equal(t, 500, s.post(what, what, "me").status, what)
			assert.Contains(t, s.post(what, what, "me").body, "outcome_unknown", what)
			rec, err := s.store.Get(t.Context(), "shared", what)
			require.NoError(t, err)
			assert.Contains(t, rec.Error, errBank.Error())
			assert.Regexp(t, `^POST /shops/(\{shop\}|:shop)/orders$`, rec.Label)
		}
		assert.EqualValues(t, 2, s.runs.Load())
	})
}

func TestSilenceAtTheTimeLimitIsNotStoredAsASuccess(t *testing.T) {
	eachApp(t, 50*time.Millisecond, func(t *testing.T, s *shop) {
		assert.Contains(t, s.post("k", "give up", "me").body, "outcome_unknown")
	})
}

func TestAGuardOnTheWholeRouterKeepsItsNotFound(t *testing.T) {
	guard, err := oncehttp.Middleware(open(t), oncehttp.Options{Scope: oncehttp.SharedScope})
	require.NoError(t, err)
	c, g, e := chi.NewRouter(), gin.New(), echo.New()
	c.Use(guard)
	c.Get("/", http.NotFound) // chi runs no middleware until it has a route
	g.Use(ginguard.Guard(guard, nil))
	e.Use(echoguard.Guard(guard))
	for name, router := range map[string]http.Handler{"chi": c, "gin": g, "echo": e} {
		s := &shop{t: t, server: httptest.NewServer(router)}
		assert.Equal(t, 404, s.post(name, "", "me").status, name)
		s.server.Close()
	}
}

func open(t *testing.T) *onceward.Store {
	store, err := onceward.Open(filepath.Join(t.TempDir(), "keys.db"), onceward.Options{})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, store.Close()) })
	return store
}

func TestEchoWrapMiddlewareNeverStoresAnErrorAsASuccess(t *testing.T) {
	store := open(t)
	guard, err := oncehttp.Middleware(store, oncehttp.Options{Scope: oncehttp.SharedScope})
	require.NoError(t, err)
	s := &shop{t: t}
	e := echo.New()
	e.Use(middleware.Recover())
	e.POST("/shops/:shop/orders", func(c *echo.Context) error {
		s.runs.Add(1)
		switch c.Request().Header.Get("Idempotency-Key") {
		case "decline":
			return echo.NewHTTPError(http.StatusPaymentRequired, "declined")
		case "fail":
			return errBank
		case "panic":
			panic(errBank)
		}
		return c.NoContent(http.StatusCreated)
	}, echo.WrapMiddleware(guard))
	s.server = httptest.NewServer(e)
	defer s.server.Close()

	for key, status := range map[string]int{"decline": 402, "fail": 500, "panic": 500} {
		assert.Equal(t, status, s.post(key, "", "me").status, key)
		assert.Contains(t, s.post(key, "", "me").body, "outcome_unknown", key)
	}
	s.post("create", "", "me")
	assert.Equal(t, reply{status: 201, replayed: true}, s.post("create", "", "me"))
	assert.EqualValues(t, 4, s.runs.Load())
}

func TestSilenceIsASuccessBehindOtherMiddlewareThatEchoWraps(t *testing.T) {
	guard, err := oncehttp.Middleware(open(t), oncehttp.Options{Scope: oncehttp.SharedScope})
	require.NoError(t, err)
	other := echo.WrapMiddleware(func(next http.Handler) http.Handler { return next })
	adapted, plain := echo.New(), echo.New()
	adapted.POST("/*", func(*echo.Context) error { return nil }, other, echoguard.Guard(guard))
	plain.POST("/*", echo.WrapHandler(guard(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))), other)
	for key, router := range map[string]http.Handler{"adapted": adapted, "plain": plain} {
		s := &shop{t: t, server: httptest.NewServer(router)}
		s.post(key, "", "me")
		assert.Equal(t, reply{status: 200, replayed: true}, s.post(key, "", "me"), key)
		s.server.Close()
	}
}

func TestGinResponseWrittenAroundTheGuardIsNotStoredAsAnEmptySuccess(t *testing.T) {
	guard, err := oncehttp.Middleware(open(t), oncehttp.Options{Scope: oncehttp.SharedScope})
	require.NoError(t, err)
	gin.SetMode(gin.TestMode)
	router := gin.New()
	withoutWriter := func(c *gin.Context) {
		guard(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { c.Next() })).ServeHTTP(c.Writer, c.Request)
		c.Abort()
	}
	router.POST("/shops/:shop/orders", withoutWriter, func(c *gin.Context) { c.String(http.StatusPaymentRequired, "declined") })
	s := &shop{t: t, server: httptest.NewServer(router)}
	defer s.server.Close()
	assert.Equal(t, 402, s.post("k", "", "me").status)
	assert.Contains(t, s.post("k", "", "me").body, "outcome_unknown")
}
