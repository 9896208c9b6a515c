package oncegrpc

import (
	"encoding/base64"
	"strings"

	"google.golang.org/grpc/metadata"

	"github.com/onceward/onceward/contrib/oncerpc"
)

// grpc-go hands out binary metadata decoded, where oncerpc has it as it is sent.

func toWire(md metadata.MD) oncerpc.Metadata {
	wire := make(oncerpc.Metadata, len(md))
	for name, values := range md {
		wire.Append(name, values...)
	}
	for name, values := range wire {
		if strings.HasSuffix(name, "-bin") {
			for i, value := range values {
				values[i] = base64.RawStdEncoding.EncodeToString([]byte(value))
			}
		}
	}
	return wire
}

// fromWire leaves out a binary value that is not base64, which only a verdict or another library can have stored.
func fromWire(wire oncerpc.Metadata) metadata.MD {
	md := make(metadata.MD, len(wire))
	for name, values := range wire {
		if !strings.HasSuffix(name, "-bin") {
			md.Append(name, values...)
			continue
		}
		for _, value := range values {
			if decoded, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(value, "=")); err == nil {
				md.Append(name, string(decoded))
			}
		}
	}
	return md
}
