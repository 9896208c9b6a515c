package oncehttp

import (
	"bytes"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/onceward/onceward"
)

// grpcStatuses gives the HTTP status that a gRPC status code means. The codes that are
// missing mean 500, since each can follow finished work: RESOURCE_EXHAUSTED, for one,
// is also what a reply over the size limit becomes.
var grpcStatuses = map[string]int{
	"0":  http.StatusOK,
	"3":  http.StatusBadRequest,     // INVALID_ARGUMENT
	"4":  http.StatusGatewayTimeout, // DEADLINE_EXCEEDED
	"5":  http.StatusNotFound,       // NOT_FOUND
	"6":  http.StatusConflict,       // ALREADY_EXISTS
	"7":  http.StatusForbidden,      // PERMISSION_DENIED
	"9":  http.StatusConflict,       // FAILED_PRECONDITION
	"10": http.StatusConflict,       // ABORTED
	"11": http.StatusBadRequest,     // OUT_OF_RANGE
	"12": http.StatusNotFound,       // UNIMPLEMENTED
	"16": http.StatusUnauthorized,   // UNAUTHENTICATED
}

// The flags of the frame that ends a stream, when it is not compressed.
const (
	grpcWebTrailerFrame = 0x80
	connectEndFrame     = 0x02
)

// rpcMeaning returns the status by which resp is judged. That is its own, unless it is a
// gRPC, gRPC-Web or Connect stream, which reports errors under a 200. The text, to follow
// the status in a message, then says what it reported.
func rpcMeaning(resp onceward.Response) (status int, text string) {
	if resp.Status != http.StatusOK {
		return resp.Status, ""
	}
	mediaType := mediaTypeOf(fieldValue(resp.Header, "Content-Type"))
	if strings.HasPrefix(mediaType, "application/connect+") {
		var end struct{ Error *struct{ Code string } }
		if json.Unmarshal(lastFrame(resp.Body, connectEndFrame), &end) != nil {
			return http.StatusInternalServerError, " with no end of its Connect stream"
		}
		if end.Error != nil {
			return http.StatusInternalServerError, fmt.Sprintf(" with the Connect error %.40q", end.Error.Code)
		}
		return http.StatusOK, ""
	}

	code := fieldValue(resp.Trailer, "Grpc-Status")
	if code == "" {
		code = fieldValue(resp.Header, "Grpc-Status")
	}
	if code == "" && strings.HasPrefix(mediaType, "application/grpc-web") {
		code = grpcWebStatus(mediaType, resp.Body)
	}
	switch {
	case code == "" && !strings.HasPrefix(mediaType, "application/grpc"):
		return http.StatusOK, ""
	case grpcStatuses[code] == 0:
		status = http.StatusInternalServerError
	default:
		status = grpcStatuses[code]
	}
	return status, fmt.Sprintf(" with the gRPC status %.40q", code)
}

// grpcWebStatus returns the status in the trailers that end a gRPC-Web body, or "".
func grpcWebStatus(mediaType string, body []byte) string {
	if strings.HasPrefix(mediaType, "application/grpc-web-text") {
		// Each flush is padded on its own, so the whole is not one base64 text.
		decoded := make([]byte, 0, len(body))
		for quantum := range slices.Chunk(body, 4) {
			var err error
			if decoded, err = base64.StdEncoding.AppendDecode(decoded, quantum); err != nil {
				return ""
			}
		}
		body = decoded
	}
	for line := range bytes.Lines(lastFrame(body, grpcWebTrailerFrame)) {
		name, value, _ := strings.Cut(string(line), ":")
		if strings.EqualFold(name, "grpc-status") {
			return strings.TrimSpace(value)
		}
	}
	return ""
}

// lastFrame returns the payload of a stream's last frame, if that has these flags. A frame
// is a byte of flags, four of length, and the payload.
func lastFrame(stream []byte, flags byte) []byte {
	const prefix = 5
	for len(stream) >= prefix {
		size, rest := uint64(binary.BigEndian.Uint32(stream[1:])), stream[prefix:]
		switch {
		case size < uint64(len(rest)):
			stream = rest[size:]
		case size == uint64(len(rest)) && stream[0] == flags:
			return rest
		default:
			return nil
		}
	}
	return nil
}
