package boltfile

// Path returns the path that the file was opened by.
func (f *File) Path() string { return f.path }
