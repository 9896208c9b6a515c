//go:build !linux && !darwin && !freebsd && !windows

package oncehttp

func volumeOf(string) volume { return volume{} }
