// Package rpctest puts the interceptors of all three RPC libraries through the same tests, with
// their real clients and servers. It is a module of its own, so that none of them requires another's library.
package rpctest
