package proxy

import (
	"bytes"
	"crypto/tls"
	"errors"
	"log/slog"
	"os"
	"sync"
	"time"
)

// recheckEvery is how often, at most, a handshake looks for a renewed certificate.
const recheckEvery = time.Second

// ServerTLS returns the TLS configuration for a certificate chain and its key, in PEM files.
// It takes up a renewed pair by itself, and keeps the last good one while the files do not
// make a pair, as between the writes of a renewal.
func ServerTLS(certFile, keyFile string, log *slog.Logger) (*tls.Config, error) {
	c := &certificate{certFile: certFile, keyFile: keyFile, log: log, checked: time.Now()}
	if err := c.load(); err != nil {
		return nil, err
	}
	// The deadlines and the early answers of a [client] are made for HTTP/1.1.
	return &tls.Config{GetCertificate: c.get, NextProtos: []string{"http/1.1"}}, nil
}

type certificate struct {
	certFile, keyFile string
	log               *slog.Logger

	mu              sync.Mutex
	current         *tls.Certificate
	certPEM, keyPEM []byte // of current
	checked         time.Time
	// complaint is the last failure that was logged, if none has loaded since.
	complaint string
}

func (c *certificate) get(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Since(c.checked) < recheckEvery {
		return c.current, nil
	}
	c.checked = time.Now()
	switch err := c.load(); {
	case err == nil:
		c.complaint = ""
	case err.Error() != c.complaint:
		c.complaint = err.Error()
		c.log.Warn("onceward: the certificate's files cannot be used, so the earlier one is still served",
			"error", c.complaint, "expires", c.current.Leaf.NotAfter)
	}
	return c.current, nil
}

// load compares contents, since a renewal may swap a link, and need not change a file's time.
func (c *certificate) load() error {
	certPEM, certErr := os.ReadFile(c.certFile)
	keyPEM, keyErr := os.ReadFile(c.keyFile)
	if err := errors.Join(certErr, keyErr); err != nil {
		return err
	}
	if c.current != nil && bytes.Equal(certPEM, c.certPEM) && bytes.Equal(keyPEM, c.keyPEM) {
		return nil
	}
	const byteOrderMark = "\uFEFF" // which would hide the first block
	pair, err := tls.X509KeyPair(bytes.TrimPrefix(certPEM, []byte(byteOrderMark)), bytes.TrimPrefix(keyPEM, []byte(byteOrderMark)))
	if err != nil {
		return err
	}
	c.current, c.certPEM, c.keyPEM = &pair, certPEM, keyPEM
	if expires := pair.Leaf.NotAfter; time.Now().After(expires) {
		c.log.Warn("onceward: the certificate has expired, so clients will refuse it; renew it", "expires", expires)
	} else {
		c.log.Info("onceward: a certificate was loaded", "expires", expires)
	}
	return nil
}
