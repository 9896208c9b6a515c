package oncehttp

import "golang.org/x/sys/windows"

func volumeOf(path string) volume {
	name, err := windows.UTF16PtrFromString(path)
	if err != nil {
		return volume{}
	}
	var free, size uint64
	if windows.GetDiskFreeSpaceEx(name, &free, &size, nil) != nil {
		return volume{}
	}
	return volume{size: int64(size), free: int64(free)}
}
