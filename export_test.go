package onceward

import "github.com/onceward/onceward/internal/filestore"

// FileDriver returns the driver of a store in a file.
func (s *Store) FileDriver() *filestore.Store { return s.driver.(*filestore.Store) }
