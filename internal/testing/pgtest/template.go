package pgtest

import (
	"io/fs"
	"os"
	"path/filepath"
	"sync"
)

// template is the first cluster of this process, as initdb left it. Writing it out again is
// several times quicker than initdb. It is kept in memory, so that nothing has to remove it.
var template struct {
	sync.Mutex
	password string
	entries  []clusterEntry
}

// clusterEntry is a file or a folder, by its path in the data folder.
type clusterEntry struct {
	path  string
	isDir bool
	data  []byte
}

// copyCluster makes the data folder from the template, or with initdb if there is none yet.
func (s *Server) copyCluster() (err error) {
	template.Lock()
	defer template.Unlock()
	if template.entries == nil {
		if err := s.initCluster(); err != nil {
			return err
		}
		template.password = s.password
		template.entries, err = readCluster(os.DirFS(s.data()))
		return err
	}

	s.password = template.password
	paths := []string{s.dir}
	for _, entry := range template.entries {
		path := filepath.Join(s.data(), entry.path)
		if entry.isDir {
			err = os.Mkdir(path, 0o700)
		} else {
			err = os.WriteFile(path, entry.data, 0o600)
		}
		if err != nil {
			return err
		}
		paths = append(paths, path)
	}
	s.account, err = handOver(paths...)
	return err
}

// readCluster returns each folder before its contents.
func readCluster(cluster fs.FS) ([]clusterEntry, error) {
	var entries []clusterEntry
	err := fs.WalkDir(cluster, ".", func(path string, d fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		entry := clusterEntry{path: path, isDir: d.IsDir()}
		if !entry.isDir {
			entry.data, err = fs.ReadFile(cluster, path)
		}
		entries = append(entries, entry)
		return err
	})
	if err != nil {
		return nil, err
	}
	return entries, nil
}
