-- The tables of package oncesql, for MariaDB and MySQL.
-- The application needs SELECT, INSERT, UPDATE and DELETE on both.

-- state is 'committed', 'barred' or 'open'. due is in Unix seconds.
-- The row whose id is 'database' tells this database from others, and must stay.
CREATE TABLE IF NOT EXISTS onceward_receipts (
    id     VARBINARY(36) NOT NULL PRIMARY KEY,
    store  VARBINARY(36) NOT NULL,
    state  VARBINARY(9)  NOT NULL,
    bars   BIGINT        NOT NULL,
    due    BIGINT        NOT NULL,
    result LONGBLOB,
    INDEX onceward_receipts_due (store, due)
) ENGINE = InnoDB;

-- Messages on their way to the store's outbox.
CREATE TABLE IF NOT EXISTS onceward_messages (
    number  BIGINT        NOT NULL AUTO_INCREMENT PRIMARY KEY,
    store   VARBINARY(36) NOT NULL,
    lane    VARBINARY(36) NOT NULL,
    message LONGBLOB      NOT NULL
) ENGINE = InnoDB;
