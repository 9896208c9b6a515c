package proxy

import (
	"cmp"
	"errors"
	"net"
	"net/url"
	"strconv"
	"strings"
)

// ParseURL reads an http or https URL. Its errors leave out the text, which may
// hold a password.
func ParseURL(text string) (*url.URL, error) {
	u, err := url.Parse(strings.TrimSpace(text))
	if err != nil || (u.Scheme != "http" && u.Scheme != "https") || u.Hostname() == "" {
		return nil, errors.New("it is not a URL such as http://127.0.0.1:3000")
	}
	if strings.HasSuffix(u.Host, ":") { // an unset shell variable must not mean port 80
		return nil, errors.New("it has a colon and no port")
	}
	if port, err := strconv.ParseUint(cmp.Or(u.Port(), "80"), 10, 16); err != nil || port == 0 {
		return nil, errors.New("its port is not between 1 and 65535")
	}
	return u, nil
}

// ParseUpstream is [ParseURL] for the service behind the proxy. A path is put in
// front of each request's.
func ParseUpstream(text string) (*url.URL, error) {
	u, err := ParseURL(text)
	if err == nil && (u.User != nil || u.RawQuery != "" || u.Fragment != "") {
		return nil, errors.New("it has a user, a query or a fragment, which would not be sent; give only a scheme, a host and a path")
	}
	return u, err
}

// ParseAuthURL is [ParseURL] for the auth endpoint.
func ParseAuthURL(text string) (*url.URL, error) {
	u, err := ParseURL(text)
	if err == nil && u.User != nil {
		return nil, errors.New("it has a user, which would take the place of the caller's Authorization header; put a token in its query instead")
	}
	return u, err
}

// Loops reports whether upstream plainly names the address that the proxy listens
// on, where one request would be forwarded until no file descriptor was left.
func Loops(upstream *url.URL, listen net.Addr) bool {
	own, ok := listen.(*net.TCPAddr)
	usualPort := "80"
	if upstream.Scheme == "https" {
		usualPort = "443"
	}
	if !ok || cmp.Or(upstream.Port(), usualPort) != strconv.Itoa(own.Port) {
		return false
	}
	host := net.ParseIP(upstream.Hostname())
	if strings.EqualFold(upstream.Hostname(), "localhost") {
		host = net.IPv4(127, 0, 0, 1)
	}
	return host.Equal(own.IP) || (own.IP.IsUnspecified() && (host.IsLoopback() || host.IsUnspecified()))
}
