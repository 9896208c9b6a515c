// Package outbox sends messages that commit with the effect they announce.
//
// [Send] writes a message in one of the store's transactions, so it exists if and
// only if that transaction commits. On PostgreSQL, postgres.Send does the same in a
// transaction of the database. [Relay] then delivers it at least once, to a Go
// function or to a [Webhook], under an ID that never changes. A receiver that
// deduplicates by that ID acts on it once.
package outbox
