-- The tables of package oncesql, for SQLite.

-- state is 'committed', 'barred' or 'open'. due is in Unix seconds.
-- The row whose id is 'database' tells this database from others, and must stay.
CREATE TABLE IF NOT EXISTS onceward_receipts (
    id     TEXT    NOT NULL PRIMARY KEY,
    store  TEXT    NOT NULL,
    state  TEXT    NOT NULL,
    bars   INTEGER NOT NULL,
    due    INTEGER NOT NULL,
    result BLOB
);
CREATE INDEX IF NOT EXISTS onceward_receipts_due ON onceward_receipts (store, due);

-- Messages on their way to the store's outbox.
CREATE TABLE IF NOT EXISTS onceward_messages (
    number  INTEGER PRIMARY KEY,
    store   TEXT NOT NULL,
    lane    TEXT NOT NULL,
    message BLOB NOT NULL
);
