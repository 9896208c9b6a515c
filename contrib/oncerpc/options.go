package oncerpc

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/onceward/onceward"
)

const (
	defaultKeyField = "request_id"
	defaultWait     = 5 * time.Second
)

// Options configures a [Guard]. Only Scope is required.
type Options struct {
	// Scope names the caller that a call's key belongs to. It must be a stable,
	// authenticated identity such as an account ID, and not a token that gets refreshed.
	// An empty result refuses the call. Use [SharedScope] if all callers may see each
	// other's responses.
	Scope func(context.Context, *Call) string

	// KeyField is the string field of a request that holds its key. Default: "request_id".
	// With "-", only metadata does.
	KeyField string

	// RequireKey refuses unary calls that bring no key. Default: they reach the handler
	// unguarded, and are counted.
	RequireKey bool

	// TTL is how long an outcome is replayed. Default: the store's.
	TTL time.Duration

	// ReferenceTTL is how long a late retry is refused rather than run again.
	// Default: no longer than TTL.
	ReferenceTTL time.Duration

	// Wait is how long a duplicate waits for the running call before it is refused as in
	// progress, and never more than nine tenths of the time to its deadline. A hedged call
	// that is refused may fail although its twin succeeds. Default: 5 s.
	Wait time.Duration

	// Timeout ends the handler's context, which the caller's deadline does not.
	// Default: the store's WorkTimeout.
	Timeout time.Duration

	// FingerprintMetadata names request metadata that must also match on a retry.
	// Default: only the method and the message count.
	FingerprintMetadata []string

	// Policy decides what a handler's error does to its record: StateFailed, StateRetryable
	// or StateUnknown. It returns zero to leave that to the usual table, and must not modify
	// the status. Default: the table alone.
	Policy func(*Call, *status.Status) onceward.State

	// Notes picks what is written with the reservation, for a reconciler or an operator to
	// read. Notes are stored in the clear, so leave secrets out. Default: none.
	Notes func(context.Context, *Call) map[string]string

	// Methods has what is particular to single methods, by their full names, such as
	// "/shop.v1.Payments/Charge".
	Methods map[string]MethodOptions
}

// MethodOptions configures one method. The zero value suits any.
type MethodOptions struct {
	// Unguarded lets every call through, with or without a key. It is for a method that has
	// no side effects and whose schema does not say so.
	Unguarded bool

	// RequireKey is [Options.RequireKey] for this method.
	RequireKey bool

	// IgnoreFields are the paths of fields that may differ on a retry, such as "meta.sent_at".
	IgnoreFields []string

	// MarksNoReturn declares that the handler calls MarkNoReturn on its claim before any
	// effect, so that an error, panic or crash before that call lets the retry run.
	MarksNoReturn bool

	// Transactional declares that the handler has no effect but through [Commit]. After any
	// failure or crash the retry then runs or is replayed.
	Transactional bool

	// InSteps declares that every effect of the handler is inside an [onceward.Step].
	InSteps bool

	// KeepRequest stores the request message, in the clear, until the operation is final,
	// so that a [Resumer] can finish it without the client.
	KeepRequest bool
}

// SharedScope is an [Options.Scope] that puts every caller in the one scope "shared".
// Whoever knows a key and its request can then read the response.
func SharedScope(context.Context, *Call) string { return "shared" }

// checked returns o with its defaults filled in, sharing nothing that the caller could edit later.
func (o Options) checked() (Options, error) {
	if o.Scope == nil {
		return o, invalid("Options.Scope is nil: name the caller of each call, or use SharedScope")
	}
	for name, d := range map[string]time.Duration{"TTL": o.TTL, "ReferenceTTL": o.ReferenceTTL, "Wait": o.Wait, "Timeout": o.Timeout} {
		if d < 0 {
			return o, invalid("Options.%s is negative: use zero for the default", name)
		}
	}
	var err error
	if o.KeyField, err = checkedKeyField(o.KeyField); err != nil {
		return o, err
	}

	var names []string
	for _, name := range o.FingerprintMetadata {
		names = append(names, strings.ToLower(strings.TrimSpace(name)))
	}
	// The order in which they were listed must not change a fingerprint.
	slices.Sort(names)
	o.FingerprintMetadata = slices.Compact(names)

	o.Methods = maps.Clone(o.Methods)
	for name, method := range o.Methods {
		if err := method.check(name); err != nil {
			return o, invalid("Options.Methods[%q]: %v", name, err)
		}
		method.IgnoreFields = slices.Clone(method.IgnoreFields)
		o.Methods[name] = method
	}
	o.Wait = cmp.Or(o.Wait, defaultWait)
	return o, nil
}

func checkedKeyField(name string) (string, error) {
	if name != "" && name != "-" && !protoreflect.Name(name).IsValid() {
		return "", invalid("KeyField is %q: give the name of a top-level field, such as %q", name, defaultKeyField)
	}
	return cmp.Or(name, defaultKeyField), nil
}

// check finds what mistakes it can. A service whose schema is not linked is taken on trust.
func (m MethodOptions) check(name string) error {
	serviceName, methodName, ok := splitMethod(name)
	if !ok {
		return fmt.Errorf("a method's full name has the form %q", "/shop.v1.Payments/Charge")
	}
	service := findService(serviceName)
	if service == nil {
		return nil
	}
	method := service.Methods().ByName(methodName)
	if method == nil {
		return fmt.Errorf("%s has no such method", serviceName)
	}
	for _, path := range m.IgnoreFields {
		if !hasField(method.Input(), path) {
			return fmt.Errorf("IgnoreFields: %s has no field %q", method.Input().FullName(), path)
		}
	}
	return nil
}

func hasField(message protoreflect.MessageDescriptor, path string) bool {
	name, rest, nested := strings.Cut(path, ".")
	field := message.Fields().ByName(protoreflect.Name(name))
	if field == nil || !nested {
		return field != nil
	}
	return field.Message() != nil && !field.IsMap() && hasField(field.Message(), rest)
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", onceward.ErrInvalid, fmt.Sprintf(format, args...))
}
