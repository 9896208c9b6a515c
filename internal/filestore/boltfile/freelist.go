package boltfile

// bbolt gives no access to its list of free pages, so this file reaches it by reflection. It is
// the only one that changes anything inside bbolt. Open refuses a release with other fields.

import (
	"errors"
	"reflect"
	"slices"
	"sync"

	"go.etcd.io/bbolt"
)

var errUnknownBolt = errors.New("this release of go.etcd.io/bbolt keeps its free pages in an unknown way; build with the one in Onceward's go.mod")

// freeList is bbolt's list for one open file. Only the writer may use it, apart from pin.
type freeList struct {
	// ids is the sorted slice of the pages that can be allocated now.
	ids reflect.Value
	// pending maps a commit to the pages that it freed, while a reader may need them.
	pending reflect.Value
	// pendingIDs is the place of those pages in a value of pending.
	pendingIDs []int
	// allocs maps a page to the commit that allocated it.
	allocs                          reflect.Value
	reload, addReader, removeReader reflect.Value
	// metaLock guards the list of readers.
	metaLock *sync.Mutex
	pageSize int64
}

// exposed returns a struct's unexported field in a form that can be used.
func exposed(of reflect.Value, name string) reflect.Value {
	field := of.FieldByName(name)
	return reflect.NewAt(field.Type(), field.Addr().UnsafePointer()).Elem()
}

// freeListOf is for a database that is open for writing.
func freeListOf(db *bbolt.DB, pageSize int64) (l *freeList, err error) {
	defer func() {
		if recover() != nil {
			l, err = nil, errUnknownBolt
		}
	}()
	fields := reflect.ValueOf(db).Elem()
	list := exposed(fields, "freelist").Elem()
	l = &freeList{
		ids:          exposed(list.Elem(), "ids"),
		pending:      exposed(list.Elem(), "pending"),
		allocs:       exposed(list.Elem(), "allocs").Addr(),
		reload:       list.MethodByName("NoSyncReload"),
		addReader:    list.MethodByName("AddReadonlyTXID"),
		removeReader: list.MethodByName("RemoveReadonlyTXID"),
		metaLock:     exposed(fields, "metalock").Addr().Interface().(*sync.Mutex),
		pageSize:     pageSize,
	}
	freed, _ := l.pending.Type().Elem().Elem().FieldByName("ids")
	l.pendingIDs = freed.Index
	page, commit := l.allocs.Type().Elem().Key(), l.allocs.Type().Elem().Elem()
	known := page.Kind() == reflect.Uint64 && commit.Kind() == reflect.Uint64 && l.ids.Type().Elem() == page && l.pending.Type().Key() == commit &&
		freed.Type.Elem() == page && l.reload.Type().In(0).Elem() == page && l.addReader.Type().In(0) == commit && l.removeReader.Type().In(0) == commit
	if !known {
		return nil, errUnknownBolt
	}
	return l, nil
}

func (l *freeList) len() int { return l.ids.Len() }

func (l *freeList) at(i int) uint64 { return l.ids.Index(i).Uint() }

func (l *freeList) pages() []uint64 {
	ids := make([]uint64, l.len())
	for i := range ids {
		ids[i] = l.at(i)
	}
	return ids
}

// setPages replaces the pages that can be allocated now. They must be in order.
func (l *freeList) setPages(ids []uint64) {
	list := reflect.MakeSlice(l.reload.Type().In(0), len(ids), len(ids))
	for i, id := range ids {
		list.Index(i).SetUint(id)
	}
	l.reload.Call([]reflect.Value{list})
}

// has reports whether the pages add up to bytes, and to inRuns if only whole runs of runPages are counted.
func (l *freeList) has(bytes, inRuns, runPages int64) bool {
	if int64(l.len())*l.pageSize < bytes {
		return false
	}
	var run int64
	for i := 0; i < l.len() && inRuns > 0; i++ {
		if i > 0 && l.at(i) != l.at(i-1)+1 {
			run = 0
		}
		run++
		if run == runPages {
			inRuns -= runPages * l.pageSize
			run = 0
		}
	}
	return inRuns <= 0
}

// freedBy returns the pages that a commit has freed so far, each followed by its overflow.
func (l *freeList) freedBy(commit uint64) (ids []uint64) {
	own := l.pending.MapIndex(reflect.ValueOf(commit).Convert(l.pending.Type().Key()))
	if !own.IsValid() {
		return nil
	}
	for _, id := range own.Elem().FieldByIndex(l.pendingIDs).Seq2() {
		ids = append(ids, id.Uint())
	}
	return ids
}

// holdsBack reports whether pages that were freed up to a commit cannot be allocated yet.
func (l *freeList) holdsBack(commit uint64) bool {
	return slices.ContainsFunc(l.pending.MapKeys(), func(freedBy reflect.Value) bool { return freedBy.Uint() <= commit })
}

// pin keeps the pages of a commit from being reused, as a read transaction does, but holds up
// no remap. The caller has such a transaction open.
func (l *freeList) pin(commit uint64) (unpin func()) {
	args := []reflect.Value{reflect.ValueOf(commit).Convert(l.addReader.Type().In(0))}
	call := func(method reflect.Value) {
		l.metaLock.Lock()
		defer l.metaLock.Unlock()
		method.Call(args)
	}
	call(l.addReader)
	return func() { call(l.removeReader) }
}

// noteAllocated records that a commit added the pages from start to end to the file. bbolt
// reuses a page that was allocated and freed after the oldest reader began, but records the
// first only of pages that came off its list. Beside a long reader it would reuse no other.
func (l *freeList) noteAllocated(start, end, commit uint64) {
	allocs := l.allocs.Elem()
	page, by := reflect.New(allocs.Type().Key()).Elem(), reflect.ValueOf(commit).Convert(allocs.Type().Elem())
	for id := start; id < end; id++ {
		page.SetUint(id)
		allocs.SetMapIndex(page, by)
	}
}
