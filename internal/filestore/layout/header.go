package layout

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"hash/crc32"
	"time"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/clock"
)

// LogID tells a log from every other. Each writable Open starts a new one.
type LogID [16]byte

func (id LogID) String() string { return hex.EncodeToString(id[:]) }

// Binding is what the file records of its log. It is zero in a file that never had one.
type Binding struct {
	// ID is the log that the file needs, or else the last one that it needed.
	ID     LogID
	Needed bool
	// Applied is the last frame that is wholly in the file. If Applying is later, a
	// checkpoint of the frames up to it was under way.
	Applied, Applying uint64
}

// bindingEntry is a Binding as it is stored. Needed is FeatureJournal.
type bindingEntry struct {
	ID                LogID
	Applied, Applying uint64
}

// ReadBinding returns the file's binding.
func ReadBinding(tx *bbolt.Tx) (Binding, error) {
	var f Format
	if err := GetHeader(tx, FormatKey, &f); err != nil {
		return Binding{}, err
	}
	needed := f.Features&FeatureJournal != 0
	if !needed && tx.Bucket(HeaderBucket).Get(BindingKey) == nil {
		return Binding{}, nil
	}
	var stored bindingEntry
	err := GetHeader(tx, BindingKey, &stored)
	return Binding{ID: stored.ID, Needed: needed, Applied: stored.Applied, Applying: stored.Applying}, err
}

// WriteBinding removes the entry if b is the zero Binding.
func WriteBinding(tx *bbolt.Tx, b Binding) error {
	if err := SetFeature(tx, FeatureJournal, b.Needed); err != nil {
		return err
	}
	if b == (Binding{}) {
		return tx.Bucket(HeaderBucket).Delete(BindingKey)
	}
	return PutHeader(tx, BindingKey, &bindingEntry{b.ID, b.Applied, b.Applying})
}

// gapEntry is a Gap as it is stored.
type gapEntry struct {
	// Since is in Unix nanoseconds, or zero if it is not known.
	Since                            int64
	Backup, LostJournal, LostRecords bool
}

// ParseGap returns the zero Gap for a file that has none. An entry that is not sound is
// taken for a backup's, which is the gap that calls most into doubt.
func ParseGap(feature bool, entry []byte) (gap driver.Gap, sound bool) {
	if !feature && entry == nil {
		return driver.Gap{}, true
	}
	var stored gapEntry
	if !ParseHeader(GapKey, entry, &stored) {
		return driver.Gap{Backup: true}, false
	}
	gap = driver.Gap{Backup: stored.Backup, LostJournal: stored.LostJournal, LostRecords: stored.LostRecords}
	if stored.Since != 0 {
		gap.Since = time.Unix(0, stored.Since)
	}
	return gap, true
}

// ReadGap returns the zero Gap for a file that has none.
func ReadGap(tx *bbolt.Tx) (driver.Gap, error) {
	var f Format
	if err := GetHeader(tx, FormatKey, &f); err != nil {
		return driver.Gap{}, err
	}
	gap, _ := ParseGap(f.Features&FeatureGap != 0, tx.Bucket(HeaderBucket).Get(GapKey))
	return gap, nil
}

// WriteGap removes the entry if gap is the zero Gap.
func WriteGap(tx *bbolt.Tx, gap driver.Gap) error {
	if gap == (driver.Gap{}) {
		return errors.Join(SetFeature(tx, FeatureGap, false), tx.Bucket(HeaderBucket).Delete(GapKey))
	}
	stored := gapEntry{Backup: gap.Backup, LostJournal: gap.LostJournal, LostRecords: gap.LostRecords}
	if !gap.Since.IsZero() {
		stored.Since = gap.Since.UnixNano()
	}
	return errors.Join(SetFeature(tx, FeatureGap, true), PutHeader(tx, GapKey, &stored))
}

// optionalHeader returns an entry that the header bucket may lack, or nil. Nothing in that bucket proves
// a key absent, so it reports damage if another entry could be this one with a damaged key.
func optionalHeader(tx *bbolt.Tx, key []byte) ([]byte, error) {
	b := tx.Bucket(HeaderBucket)
	if value := b.Get(key); value != nil {
		return value, nil
	}
	return nil, b.ForEach(func(other, value []byte) error {
		_, sound := Unseal(other, value)
		suspect := !sound && len(other) == len(key) && !bytes.Equal(other, progressKey)
		if suspect || bytes.Equal(other, key) {
			return driver.Damaged(driver.ID{}, fmt.Sprintf("a damaged key may hide the file's entry %.255q", key))
		}
		return nil
	})
}

// ReadJumps returns the jumps of store time that do not count towards retention.
func ReadJumps(tx *bbolt.Tx) ([]clock.Jump, error) {
	value, err := optionalHeader(tx, jumpsKey)
	if value == nil {
		return nil, err
	}
	body, ok := Unseal(jumpsKey, value)
	if !ok {
		return nil, driver.Damaged(driver.ID{}, "the file's downtime entry fails its checksum")
	}
	jumps := make([]clock.Jump, len(body)/binary.Size(clock.Jump{}))
	_, err = binary.Decode(body, binary.BigEndian, jumps)
	return jumps, err
}

// WriteJumps replaces them.
func WriteJumps(tx *bbolt.Tx, jumps []clock.Jump) error {
	if len(jumps) == 0 {
		return tx.Bucket(HeaderBucket).Delete(jumpsKey)
	}
	value, err := binary.Append(make([]byte, crc32.Size), binary.BigEndian, jumps)
	if err != nil {
		return err
	}
	return tx.Bucket(HeaderBucket).Put(jumpsKey, seal(jumpsKey, value))
}

func settingKey(name string) []byte { return []byte("setting:" + name) }

// ReadSetting returns "" if the name has no value.
func (v *View) ReadSetting(name string) (string, error) {
	key := settingKey(name)
	value, found, err := v.Get(SpaceHeader, key)
	if !found {
		return "", err
	}
	body, ok := Unseal(key, value)
	if !ok {
		return "", driver.Damaged(driver.ID{}, fmt.Sprintf("the setting %q fails its checksum", name))
	}
	return string(body), nil
}

// AddSetting gives a name its first value, and fails with driver.ErrConflict if it has one.
func (v *View) AddSetting(name, value string) error {
	key := settingKey(name)
	if _, found, _ := v.Get(SpaceHeader, key); found { // if the look-up fails, Put fails too
		return driver.ErrConflict
	}
	return viewed{v, SpaceHeader}.Put(key, sealed(key, []byte(value)))
}

// WriteSetting gives a name its value.
func WriteSetting(tx *bbolt.Tx, name, value string) error {
	key := settingKey(name)
	return tx.Bucket(HeaderBucket).Put(key, sealed(key, []byte(value)))
}

// ParseKeyring returns nil for a file that has none.
func ParseKeyring(feature bool, entry []byte) ([]byte, error) {
	if !feature && entry == nil {
		return nil, nil
	}
	keyring, ok := Unseal(KeyringKey, entry)
	if !ok {
		return nil, fmt.Errorf("%w: the file's keyring is missing or fails its checksum; restore a backup", driver.ErrDamaged)
	}
	return bytes.Clone(keyring), nil
}

// ReadKeyring returns nil for a file that has none.
func ReadKeyring(tx *bbolt.Tx) ([]byte, error) {
	var f Format
	if err := GetHeader(tx, FormatKey, &f); err != nil {
		return nil, err
	}
	return ParseKeyring(f.Features&FeatureKeyring != 0, tx.Bucket(HeaderBucket).Get(KeyringKey))
}

// WriteKeyring replaces it.
func WriteKeyring(tx *bbolt.Tx, keyring []byte) error {
	return errors.Join(SetFeature(tx, FeatureKeyring, true), tx.Bucket(HeaderBucket).Put(KeyringKey, sealed(KeyringKey, keyring)))
}
