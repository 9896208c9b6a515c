package bridge

// Transactions is what oncehttp needs to know of transactions.
type Transactions[Store, Claim, Response any] struct {
	// Check returns the reason why a store has no transactions, if it has none.
	Check    func(*Store) error
	Progress func(*Claim) Progress[Response]
}

// Progress is how far work has taken its claim.
type Progress[Response any] struct {
	// NoReturn means that it has marked its point of no return.
	NoReturn bool
	// Committed is the response that CompleteTx committed, whole even if only its
	// reference was stored.
	Committed *Response
	// Uncommitted is why the store, and not the work, failed the last CompleteTx.
	Uncommitted error
	// RolledBack means that the work itself failed a CompleteTx.
	RolledBack bool
}
