package oncerpc

import (
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/dynamicpb"
)

// A Call is a request, whichever library carries it. The functions in [Options] must not modify it.
type Call struct {
	// Method is the full name, such as "/shop.v1.Payments/Charge". It is the Kind of the call's
	// record, and so picks its reconciler.
	Method string
	// Metadata is the request's.
	Metadata Metadata
	// Message is nil if the request is not a protobuf message.
	Message proto.Message
	// Schema describes the method. If it is nil, the method is looked up among those that are linked.
	Schema protoreflect.MethodDescriptor
	// NoSideEffects marks a method as the option idempotency_level in its schema would.
	NoSideEffects bool
}

// Metadata is as it is sent: the values of a name that ends in "-bin" are in base64.
// Names are in lower case.
type Metadata map[string][]string

// Get returns the first value of a name, in any letter case, or "".
func (m Metadata) Get(name string) string {
	if values := m[strings.ToLower(name)]; len(values) > 0 {
		return values[0]
	}
	return ""
}

// Append adds values to a name, in any letter case.
func (m Metadata) Append(name string, values ...string) {
	name = strings.ToLower(name)
	m[name] = slices.Concat(m[name], values)
}

// Changes returns the names whose values are not as they were before, with all their values.
// A name that has been removed has none.
func (m Metadata) Changes(before Metadata) Metadata {
	changes := Metadata{}
	for _, side := range []Metadata{m, before} {
		for name := range side {
			if !slices.Equal(m[name], before[name]) {
				changes[name] = m[name]
			}
		}
	}
	return changes
}

// NewRequest returns an empty request of the method's type, or nil if there is no schema.
func (c *Call) NewRequest() proto.Message {
	if schema := c.schema(); schema != nil {
		return newMessage(schema.Input())
	}
	return nil
}

func (c *Call) schema() protoreflect.MethodDescriptor {
	if c.Schema != nil {
		return c.Schema
	}
	serviceName, methodName, _ := splitMethod(c.Method)
	if service := findService(serviceName); service != nil {
		return service.Methods().ByName(methodName)
	}
	return nil
}

// standardServices only read, though their schemas do not say so.
var standardServices = []string{"/grpc.health.", "/grpc.reflection.", "/grpc.channelz."}

func (c *Call) hasSideEffects() bool {
	if c.NoSideEffects || slices.ContainsFunc(standardServices, func(prefix string) bool { return strings.HasPrefix(c.Method, prefix) }) {
		return false
	}
	schema := c.schema()
	if schema == nil {
		return true
	}
	options, _ := schema.Options().(*descriptorpb.MethodOptions)
	return options.GetIdempotencyLevel() != descriptorpb.MethodOptions_NO_SIDE_EFFECTS
}

func splitMethod(full string) (protoreflect.FullName, protoreflect.Name, bool) {
	path, rooted := strings.CutPrefix(full, "/")
	service, method, _ := strings.Cut(path, "/")
	serviceName, methodName := protoreflect.FullName(service), protoreflect.Name(method)
	return serviceName, methodName, rooted && serviceName.IsValid() && methodName.IsValid()
}

func findService(name protoreflect.FullName) protoreflect.ServiceDescriptor {
	found, _ := protoregistry.GlobalFiles.FindDescriptorByName(name)
	service, _ := found.(protoreflect.ServiceDescriptor)
	return service
}

// newMessage prefers the generated type, which is what other interceptors expect.
func newMessage(descriptor protoreflect.MessageDescriptor) proto.Message {
	generated, err := protoregistry.GlobalTypes.FindMessageByName(descriptor.FullName())
	if err != nil || generated.Descriptor() != descriptor {
		return dynamicpb.NewMessage(descriptor)
	}
	return generated.New().Interface()
}
