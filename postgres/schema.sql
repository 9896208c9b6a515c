-- Onceward's schema, version 2. Apply it in one transaction.
CREATE SCHEMA IF NOT EXISTS onceward;

-- One row. Store time is the server's clock in Unix nanoseconds, plus clock_offset.
CREATE TABLE onceward.store (
    single       boolean PRIMARY KEY DEFAULT true CHECK (single),
    id           uuid    NOT NULL DEFAULT gen_random_uuid(),
    version      integer NOT NULL,
    clock_offset bigint  NOT NULL DEFAULT 0
);
INSERT INTO onceward.store (version) VALUES (2);

-- Revisions are fencing tokens. Each is timeline.base plus a number from here.
-- Never restart this sequence, or give it a cache.
CREATE SEQUENCE onceward.revisions;

-- state is 1 running, 2 completed, 3 failed, 4 retryable or 5 unknown.
-- lease is negative if the server has ended the transaction of a running record.
-- since and due are in store time. If expires is true, nothing is left of the record when it is due.
CREATE TABLE onceward.records (
    revision bigint   NOT NULL,
    since    bigint   NOT NULL,
    due      bigint   NOT NULL,
    lease    bigint,
    checksum integer  NOT NULL,
    state    smallint NOT NULL,
    scope    bytea    NOT NULL,
    key      bytea    NOT NULL,
    data     bytea    NOT NULL,
    expires  boolean  NOT NULL,
    PRIMARY KEY (scope, key)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000);
CREATE INDEX records_running ON onceward.records (revision) WHERE state = 1;
CREATE INDEX records_settled ON onceward.records (due, revision) WHERE state BETWEEN 2 AND 4;
CREATE INDEX records_unknown ON onceward.records (due, revision) WHERE state = 5;

-- A row for each replica that is alive.
CREATE TABLE onceward.leases (
    id      bigint      PRIMARY KEY,
    renewed timestamptz NOT NULL,
    length  interval    NOT NULL
);

-- One row: the server on which the store was last seen. Records are written only while it names the
-- server that is running, so a failover or a restore is dealt with first. Never edit it.
CREATE TABLE onceward.timeline (
    single    boolean     PRIMARY KEY DEFAULT true CHECK (single),
    base      bigint      NOT NULL DEFAULT 0,
    started   timestamptz,
    file      text,
    written   xid8        NOT NULL DEFAULT pg_current_xact_id(),
    cluster   text        NOT NULL DEFAULT '',
    number    text        NOT NULL DEFAULT '',
    major     integer     NOT NULL DEFAULT 0,
    database  bigint      NOT NULL DEFAULT 0,
    relation  bigint      NOT NULL DEFAULT 0,
    noticed   timestamptz NOT NULL DEFAULT now(),
    pending   boolean     NOT NULL DEFAULT false,
    lost      boolean     NOT NULL DEFAULT false,
    cause     text        NOT NULL DEFAULT '',
    until     bigint      NOT NULL DEFAULT 0,
    concluded bigint      NOT NULL DEFAULT 0
);

-- A row for each replica that has not closed its store. After a failover, these say whether commits are lost.
CREATE TABLE onceward.replicas (
    id          bigint      PRIMARY KEY,
    beat        bigint      NOT NULL,
    reported    bigint      NOT NULL,
    renewed     timestamptz NOT NULL DEFAULT now(),
    length      interval,
    synchronous boolean     NOT NULL DEFAULT false
);

-- The results of recent commits, for a replica that did not hear the answer.
CREATE TABLE onceward.receipts (
    writer  bigint      NOT NULL,
    number  bigint      NOT NULL,
    written timestamptz NOT NULL DEFAULT now(),
    results bigint[],
    PRIMARY KEY (writer, number)
);

-- Which replica is sweeping, or asking a reconciler about a record.
CREATE TABLE onceward.turns (
    began  bigint NOT NULL,
    lease  bigint,
    number bigint NOT NULL,
    scope  bytea  NOT NULL,
    key    bytea  NOT NULL,
    PRIMARY KEY (scope, key)
);
CREATE INDEX turns_held ON onceward.turns (lease) WHERE lease IS NOT NULL;

-- What the store remembers about its own use, such as how each kind's records are found.
CREATE TABLE onceward.settings (name bytea PRIMARY KEY, value bytea NOT NULL);

-- The audit trail. An id starts with the time in Unix nanoseconds, and role is who wrote the entry.
CREATE TABLE onceward.audit (
    since    bigint  NOT NULL,
    count    bigint  NOT NULL,
    checksum integer NOT NULL,
    role     text    NOT NULL DEFAULT session_user,
    id       bytea   PRIMARY KEY CHECK (length(id) = 16),
    data     bytea   NOT NULL
);

-- Which session of the server has the transaction of a running record, for postgres.DoTx.
CREATE TABLE onceward.sessions (revision bigint PRIMARY KEY, pid integer NOT NULL, checksum integer NOT NULL);

-- The outbox: messages that are not delivered yet. number gives their order, and created and due
-- are in store time. queued means that the topic and key have a row in lanes.
CREATE TABLE onceward.messages (
    number   bigint  GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    created  bigint  NOT NULL,
    due      bigint  NOT NULL,
    attempts integer NOT NULL,
    checksum integer NOT NULL,
    parked   boolean NOT NULL,
    queued   boolean NOT NULL DEFAULT false,
    id       text    NOT NULL,
    topic    bytea   NOT NULL,
    key      bytea   NOT NULL,
    trace    bytea   NOT NULL,
    error    bytea   NOT NULL,
    body     bytea   NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0.02);
-- No topic is empty. The condition keeps the planner from reading all of this index to find a number.
CREATE INDEX messages_by_lane ON onceward.messages (topic, key, number) WHERE topic <> '';
CREATE INDEX messages_unqueued ON onceward.messages (number) WHERE NOT queued;

-- A message gets its final number as its transaction commits.
CREATE FUNCTION onceward.number_message() RETURNS trigger LANGUAGE plpgsql
SET enable_seqscan = off SET enable_tidscan = on AS $$ BEGIN
    EXECUTE pg_catalog.format('UPDATE %s SET number = DEFAULT WHERE ctid = $1', TG_RELID::regclass) USING NEW.ctid;
    RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER number_at_commit AFTER INSERT ON onceward.messages
    DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION onceward.number_message();

-- A row for each topic and key that has messages. head is the number of the next to deliver, and due
-- is when, or null until both are looked up again. lease and claim say which relay is delivering it.
CREATE TABLE onceward.lanes (
    head  bigint NOT NULL,
    due   bigint,
    lease bigint,
    claim bigint,
    topic bytea  NOT NULL,
    key   bytea  NOT NULL,
    PRIMARY KEY (topic, key)
) WITH (autovacuum_vacuum_scale_factor = 0.02);
CREATE INDEX lanes_free ON onceward.lanes (due, head) WHERE lease IS NULL;
CREATE INDEX lanes_held ON onceward.lanes (lease) WHERE lease IS NOT NULL;
