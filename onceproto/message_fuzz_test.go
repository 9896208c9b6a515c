package onceproto_test

import (
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/onceproto"
)

// FuzzMessage reads bytes as a stored body, and as messages whose fields are known, unknown and
// packed in an Any. Storing a message must not change its fingerprint.
func FuzzMessage(f *testing.F) {
	for _, seed := range []string{
		"\x0a\x08\x0a\x01b\x12\x03\x1a\x01x\x0a\x07\x0a\x01a\x12\x02\x20\x01", // a map of two
		"\x0a\x17/google.protobuf.Struct\x12\x07\x0a\x05\x0a\x01a\x12\x00",    // an Any
		"\x1b\x08\x01\x1c\x15\x00\x00\xc0\x7f",                                // a group and a number
		`{"onceward:protobuf":{"type":"google.protobuf.Struct","bytes":"CgUKAWESAA=="}}`, `{"a":[1,null]}`,
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		var messages []proto.Message
		for _, m := range []proto.Message{&emptypb.Empty{}, &structpb.Struct{}, &anypb.Any{}} {
			if proto.Unmarshal(data, m) == nil || onceproto.Unmarshal(data, m) == nil {
				messages = append(messages, m)
			}
		}
		if m, err := onceproto.UnmarshalNew(data); err == nil {
			messages = append(messages, m)
		}
		for _, m := range messages {
			want, err := onceproto.Fingerprint(m)
			if err != nil {
				require.ErrorIs(t, err, onceward.ErrInvalid)
				continue
			}
			body, err := onceproto.Marshal(m)
			require.NoError(t, err)
			stored, err := onceproto.UnmarshalNew(body)
			require.NoError(t, err)
			require.Equal(t, want.String(), fingerprint(t, stored))
		}
	})
}
