package oncehttp

// A request's fingerprint is part of the file format: a change to its parts, their
// names or their order turns retries across an upgrade into mismatches, unless the
// earlier form is attached with WithFormer.

import (
	"fmt"
	"mime"
	"net/http"
	"strings"

	"github.com/onceward/onceward"
)

func (in *incoming) fingerprint() (onceward.Fingerprint, *problem) {
	r := in.original
	body, refused := in.bodyFingerprint()
	if refused != nil {
		return onceward.Fingerprint{}, refused
	}
	return onceward.FingerprintParts(
		onceward.Part{Name: "method", Fingerprint: onceward.FingerprintBytes([]byte(requestMethod(r)))},
		onceward.Part{Name: "path", Fingerprint: onceward.FingerprintBytes([]byte(in.path))},
		onceward.Part{Name: "query", Fingerprint: onceward.FingerprintForm(r.URL.RawQuery)},
		onceward.Part{Name: "media type", Fingerprint: mediaTypeFingerprint(r.Header.Get("Content-Type"))},
		onceward.Part{Name: "body", Fingerprint: body},
		onceward.Part{Name: "headers", Fingerprint: headersFingerprint(r, in.FingerprintHeaders)},
	), nil
}

// bodyFingerprint covers what the body decodes to. Format 1 covered the body as it
// was sent, and parsed it whatever its size.
func (in *incoming) bodyFingerprint() (onceward.Fingerprint, *problem) {
	current, refused := in.fingerprintOf(in.content, false)
	if refused != nil {
		return current, refused
	}
	parseWhole, refused := in.wasParsedWhole()
	if refused != nil || in.content == in.sent && !parseWhole {
		return current, refused
	}
	former, refused := in.fingerprintOf(in.sent, parseWhole)
	return current.WithFormer(former), refused
}

// fingerprintOf parses no more than onceward.MaxParsedBytes, unless parseWhole is set.
func (in *incoming) fingerprintOf(body *buffer, parseWhole bool) (onceward.Fingerprint, *problem) {
	contentType, parsed := in.original.Header.Get("Content-Type"), body.Len()
	if parsed > onceward.MaxParsedBytes && !parseWhole {
		// It is streamed, and at most its multipart headers are kept.
		parsed = onceward.MaxParsedBytes / 2
	}
	release, refused := in.claimForParsing(parsed)
	if refused != nil {
		return onceward.Fingerprint{}, refused
	}
	defer release()

	if parsed < body.Len() || !body.InMemory() && !parseWhole {
		f, err := onceward.FingerprintReader(contentType, body.Reader(), body.Len(), in.JSONRules)
		if err != nil {
			return f, in.bufferFailed(err)
		}
		return f, nil
	}
	data, err := body.Bytes()
	if err != nil {
		return onceward.Fingerprint{}, in.bufferFailed(err)
	}
	return onceward.FingerprintBody(contentType, data, in.JSONRules), nil
}

// mediaTypeFingerprint covers the media type and those parameters that can change
// what a body means. Format 1 covered no parameter.
func mediaTypeFingerprint(contentType string) onceward.Fingerprint {
	mediaType := mediaTypeOf(contentType)
	bare := onceward.FingerprintBytes([]byte(mediaType))
	_, parameters, _ := strings.Cut(contentType, ";")
	if strings.Trim(parameters, "; \t") == "" {
		return bare
	}
	// Parameters that do not parse count as they were written.
	if _, params, err := mime.ParseMediaType("any/any;" + parameters); err == nil {
		if strings.HasPrefix(mediaType, "multipart/") {
			delete(params, "boundary")
		}
		switch charset := strings.ToLower(params["charset"]); charset {
		case "", "utf-8", "utf8", "us-ascii":
			delete(params, "charset")
		default:
			params["charset"] = charset
		}
		if len(params) == 0 {
			return bare
		}
		parameters = mime.FormatMediaType("any/any", params) // sorts and quotes them
	}
	return onceward.FingerprintBytes([]byte(mediaType + ";" + parameters)).WithFormer(bare)
}

// headersFingerprint adds nothing for an absent header, so that choosing one more
// does not disturb the requests that never send it.
func headersFingerprint(r *http.Request, names []string) onceward.Fingerprint {
	var headers []byte
	for _, name := range names {
		values := r.Header[name]
		if name == "Host" { // net/http moves it out of the header
			values = []string{r.Host}
		}
		if len(values) > 0 {
			headers = fmt.Appendf(headers, "%s:%d:", name, len(values))
		}
		for _, value := range values {
			headers = fmt.Appendf(headers, "%d:%s", len(value), value)
		}
	}
	return onceward.FingerprintBytes(headers)
}
