//go:build !linux

package torture

import "testing"

func scratch(tb testing.TB) string { return tb.TempDir() }

func memoryFolder(tb testing.TB) string { return tb.TempDir() }
