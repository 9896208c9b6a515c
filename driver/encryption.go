package driver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
)

// Encrypter is a Driver whose store may have keys. The store encrypts the data of rows. The driver
// passes all else that it keeps for users through the [Cipher] of Config.Keys, in both directions.
type Encrypter interface {
	// Keyring returns what SwapKeyring last stored, or nil.
	Keyring(ctx context.Context) ([]byte, error)
	// SwapKeyring durably replaces the keyring, or fails with ErrConflict if that is not old.
	SwapKeyring(ctx context.Context, old, next []byte) error
	// Unused reports whether nothing was ever stored that a cipher would cover.
	Unused(ctx context.Context) (bool, error)
	// Reencrypt writes anew every outdated value that is not a row's data, and tells rewrote how many.
	// It goes on past those that it cannot read, and then fails. After it returns nil, no check or
	// replay meets an earlier version of any row or value.
	Reencrypt(ctx context.Context, rewrote func(values int)) error
	// EraseTraces removes earlier versions from the storage. remains tells an operator what it could not reach.
	EraseTraces(ctx context.Context) (remains string, err error)
}

// KeyReporter is what a [Shared] driver needs beside being an [Encrypter].
type KeyReporter interface {
	// ReportKeys durably says which keys the holder of a lease has.
	ReportKeys(ctx context.Context, lease int64, report []byte) error
	// KeyReports returns the report of each live lease, which is nil if it has made none.
	KeyReports(ctx context.Context) ([][]byte, error)
}

// Keys is a store's encryption, as its driver sees it.
type Keys interface {
	// Accept is given the keyring by an [Exclusive] driver as it opens, before it changes anything.
	// After an error the driver must not open.
	Accept(keyring []byte) error
	// Cipher returns the one that is in use now.
	Cipher() Cipher
	// Hold returns the cipher for a write, which a rekey waits for until release is called. A driver
	// needs it for writes that neither Swap makes nor its own Reencrypt waits for.
	Hold(ctx context.Context) (c Cipher, release func(), err error)
}

// Cipher encrypts and decrypts by the keyring of one moment.
type Cipher interface {
	// Encrypts is false if new values are stored as they are.
	Encrypts() bool
	// AcceptsPlaintext is false once every value is encrypted.
	AcceptsPlaintext() bool
	// Encrypt returns value itself if the cipher does not encrypt.
	Encrypt(at Place, value []byte) []byte
	// Decrypt reverses Encrypt. Its error matches ErrKeyNeeded or ErrDamaged. It may read the keyring.
	Decrypt(at Place, stored []byte) ([]byte, error)
	// Outdated reports whether a value is other than Encrypt would store it now.
	Outdated(stored []byte) bool
	// Digest returns a keyed hash that no rotation changes. It is for a cipher that encrypts.
	Digest(data []byte) ([]byte, error)
}

// ErrPlaintext comes with the ErrDamaged of a value that should be encrypted.
var ErrPlaintext = errors.New("it is not encrypted, as every value in this store must be")

// Place is where a value belongs. It can be decrypted nowhere else.
type Place struct {
	Kind PlaceKind
	// Variant tells apart the meanings that one place can have, such as a row's states.
	Variant uint8
	Names   [3]string
}

// PlaceKind is a sort of value. The numbers are part of the stored format.
type PlaceKind uint8

// A driver keeps no note of whether the parts of a message, which come last, are encrypted.
const (
	PlaceRow PlaceKind = iota + 1
	PlaceAudit
	PlaceData
	PlaceConstraint
	PlaceKeyring
	PlaceExternal
	PlaceMessageBody
	PlaceMessageTrace
	PlaceDeliveryError
)

// Place returns that of the row's data.
func (r *Row) Place() Place {
	return Place{Kind: PlaceRow, Variant: uint8(r.State), Names: [3]string{r.Scope, r.Key}}
}

// NoKeys is the [Keys] and the [Cipher] that store every value as it is.
type NoKeys struct{}

// Accept implements [Keys].
func (NoKeys) Accept([]byte) error { return nil }

// Cipher implements [Keys].
func (NoKeys) Cipher() Cipher { return NoKeys{} }

// Hold implements [Keys].
func (NoKeys) Hold(context.Context) (Cipher, func(), error) { return NoKeys{}, func() {}, nil }

// Encrypts implements [Cipher].
func (NoKeys) Encrypts() bool { return false }

// AcceptsPlaintext implements [Cipher].
func (NoKeys) AcceptsPlaintext() bool { return true }

// Encrypt implements [Cipher].
func (NoKeys) Encrypt(_ Place, value []byte) []byte { return value }

// Decrypt implements [Cipher].
func (NoKeys) Decrypt(_ Place, stored []byte) ([]byte, error) { return stored, nil }

// Outdated implements [Cipher].
func (NoKeys) Outdated([]byte) bool { return false }

// Digest implements [Cipher].
func (NoKeys) Digest([]byte) ([]byte, error) { return nil, ErrKeyNeeded }

// Undecryptable puts an error of Decrypt down to a record, if id is not zero, and to what is named.
func Undecryptable(id ID, what string, err error) error {
	if id != (ID{}) {
		what = fmt.Sprintf("scope %q, key %q: %s", id.Scope, id.Key, what)
	}
	return fmt.Errorf("%s: %w", what, err)
}

// Encrypt returns the entry as it is stored, with only ID, Since and Count left readable.
func (e AuditEntry) Encrypt(c Cipher) *AuditEntry {
	if !c.Encrypts() {
		return &e
	}
	return &AuditEntry{ID: e.ID, Since: e.Since, Count: e.Count, Ciphertext: string(c.Encrypt(e.place(), e.Data()))}
}

// Decrypt reverses Encrypt, or sets Damage. An Identity that the driver has observed since is kept.
func (e AuditEntry) Decrypt(c Cipher) AuditEntry {
	if e.Damage != nil || e.Ciphertext == "" && c.AcceptsPlaintext() {
		return e
	}
	plain := AuditEntry{ID: e.ID, Since: e.Since, Count: e.Count}
	data, err := c.Decrypt(e.place(), []byte(e.Ciphertext))
	if err == nil && !plain.SetData(data) {
		err = Damaged(ID{}, "it cannot be decoded")
	}
	if err != nil {
		return AuditEntry{ID: e.ID, Damage: Undecryptable(ID{}, "audit entry "+e.ID.String(), err)}
	}
	plain.Identity = cmp.Or(plain.Identity, e.Identity)
	return plain
}

func (e *AuditEntry) place() Place { return Place{Kind: PlaceAudit, Names: [3]string{string(e.ID[:])}} }

// Encrypt returns the message with its Body, Trace and Error as they are stored. It has its ID.
func (m Message) Encrypt(c Cipher) Message {
	if c.Encrypts() {
		m.Body = c.Encrypt(m.place(PlaceMessageBody), m.Body)
		m.Trace = encryptText(c, m.place(PlaceMessageTrace), m.Trace)
		m.Error = EncryptDeliveryError(c, m.ID, m.Error)
	}
	return m
}

// EncryptDeliveryError returns the Error of the message with an ID as it is stored.
func EncryptDeliveryError(c Cipher, id, text string) string {
	return encryptText(c, deliveryErrorPlace(id), text)
}

// Decrypt reverses Encrypt, or sets Damage.
func (m Message) Decrypt(c Cipher) Message {
	if m.Damage != nil {
		return m
	}
	var errBody, errTrace, errFailure error
	m.Body, errBody = c.Decrypt(m.place(PlaceMessageBody), m.Body)
	m.Trace, errTrace = decryptText(c, m.place(PlaceMessageTrace), m.Trace)
	m.Error, errFailure = decryptText(c, deliveryErrorPlace(m.ID), m.Error)
	if err := cmp.Or(errBody, errTrace, errFailure); err != nil {
		return Message{Number: m.Number, Damage: Undecryptable(ID{}, fmt.Sprintf("outbox message %d", m.Number), err)}
	}
	return m
}

// Outdated reports whether a message, as it is stored, has a part that c would store otherwise.
func (m *Message) Outdated(c Cipher) bool {
	return c.Outdated(m.Body) || m.Trace != "" && c.Outdated([]byte(m.Trace)) || m.Error != "" && c.Outdated([]byte(m.Error))
}

func (m *Message) place(kind PlaceKind) Place {
	return Place{Kind: kind, Names: [3]string{m.ID, m.Topic, m.Key}}
}

func deliveryErrorPlace(id string) Place {
	return Place{Kind: PlaceDeliveryError, Names: [3]string{id}}
}

func encryptText(c Cipher, at Place, text string) string {
	if text == "" {
		return ""
	}
	return string(c.Encrypt(at, []byte(text)))
}

func decryptText(c Cipher, at Place, stored string) (string, error) {
	if stored == "" {
		return "", nil
	}
	text, err := c.Decrypt(at, []byte(stored))
	return string(text), err
}
