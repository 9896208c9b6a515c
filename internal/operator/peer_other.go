//go:build !linux && !darwin && !freebsd

package operator

func peerOf(int) (_ peer, known bool) { return peer{}, false }
