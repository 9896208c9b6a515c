// Package oncesql runs a transaction of the application's own SQL database exactly once for a key.
// It works with a store in a file or in PostgreSQL, and through database/sql with any driver for
// SQLite 3.24, PostgreSQL 13, MariaDB or MySQL.
//
// Each transaction writes a receipt with its result, so the two commit together. After a crash, or
// a commit that went unanswered, a reconciler reads the receipt, or else bars the attempt from ever
// committing. Its verdict is certain, so recovery takes no quiet period and no person. It needs no
// Kind, and no entry in onceward.Options.Reconcilers.
//
// Use [Do] for a function, [Step] for one step of an operation, and [Middleware] with [Commit] for
// HTTP handlers. [Send] writes an outbox message in any of their transactions.
//
// # What work may do
//
// Its whole effect is in the transaction that it is given. It returns the error of any statement
// that fails, since the database may have rolled the transaction back. It leaves committing to this
// package. If it commits by itself, as DDL does on MariaDB and MySQL, and then fails or is killed,
// part of its effect is durable: that record stays unknown for an operator. On MariaDB and MySQL
// its tables are InnoDB, and [Attach] refuses a database that has one which cannot roll back. It writes
// to no foreign table on PostgreSQL, and no attached database on SQLite, which can commit apart from the receipt.
//
// # Durability
//
// A record must not say "completed" of a commit that a power cut can take back. For its own
// transactions alone, the package raises SQLite's synchronous to EXTRA, and PostgreSQL's
// synchronous_commit from off to on. It refuses to work with SQLite's journal_mode OFF or MEMORY, or
// on a MariaDB or MySQL that does not flush its logs at each commit. It logs an error for
// PostgreSQL's fsync=off, which test servers use.
//
// # Receipts
//
// A receipt is deleted in the background once its record is settled and the record's TTL has
// passed, also if the record was purged earlier. A bar holds no result, and stays for 30 days. Results
// and messages are encrypted if the store has keys. Several stores may share the tables, and each
// touches only its own rows.
//
// A request that sets its own OperationID, and uses it again with the same scope and key, is
// answered from the receipt for as long as there is one, unless it has Replaces. One with another
// fingerprint gets [onceward.ErrMismatch] from [Do] or [Step], unless it has IgnoreMismatch.
package oncesql
