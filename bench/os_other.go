//go:build !linux

package main

import (
	"errors"
	"os"
	"syscall"
	"time"
)

// The rest of this file lets the module compile; nothing gets past checkPlatform to call it.
func checkPlatform() error {
	return errors.New("the benchmark runs on Linux only: elsewhere the stores do not agree on what a flush is")
}

func childAttributes() *syscall.SysProcAttr   { return nil }
func processCosts(int) (time.Duration, int64) { return 0, 0 }
func deviceWritten(string) int64              { return 0 }
func killTree(int)                            {}
func residentBytes(int, bool) int64           { return 0 }
func diskBytes(string) (int64, error)         { return 0, checkPlatform() }
func flushData(*os.File) error                { return checkPlatform() }
func flushFilesystem(string) error            { return checkPlatform() }
func recache(string) error                    { return checkPlatform() }
func inMemory(string) (bool, error)           { return false, checkPlatform() }
func processorName() string                   { return "" }
