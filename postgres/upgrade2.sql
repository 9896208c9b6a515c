-- Takes Onceward's schema from version 1 to version 2. Apply it in one transaction.
-- The default is for the rows that are there, and rewrites none. Without it an older release can
-- insert no row, so it refuses new keys at once, and can still finish the work that it has begun.
ALTER TABLE onceward.records ADD COLUMN expires boolean NOT NULL DEFAULT false;
ALTER TABLE onceward.records ALTER COLUMN expires DROP DEFAULT;
CREATE TABLE onceward.settings (name bytea PRIMARY KEY, value bytea NOT NULL);
CREATE TABLE onceward.audit (
    since    bigint  NOT NULL,
    count    bigint  NOT NULL,
    checksum integer NOT NULL,
    role     text    NOT NULL DEFAULT session_user,
    id       bytea   PRIMARY KEY CHECK (length(id) = 16),
    data     bytea   NOT NULL
);
CREATE TABLE onceward.sessions (revision bigint PRIMARY KEY, pid integer NOT NULL, checksum integer NOT NULL);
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
CREATE INDEX messages_by_lane ON onceward.messages (topic, key, number) WHERE topic <> '';
CREATE INDEX messages_unqueued ON onceward.messages (number) WHERE NOT queued;
CREATE FUNCTION onceward.number_message() RETURNS trigger LANGUAGE plpgsql
SET enable_seqscan = off SET enable_tidscan = on AS $$ BEGIN
    EXECUTE pg_catalog.format('UPDATE %s SET number = DEFAULT WHERE ctid = $1', TG_RELID::regclass) USING NEW.ctid;
    RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER number_at_commit AFTER INSERT ON onceward.messages
    DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION onceward.number_message();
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
CREATE TABLE onceward.replicas (
    id          bigint      PRIMARY KEY,
    beat        bigint      NOT NULL,
    reported    bigint      NOT NULL,
    renewed     timestamptz NOT NULL DEFAULT now(),
    length      interval,
    synchronous boolean     NOT NULL DEFAULT false
);
-- Each role gets the rights on the new tables that it has on the records.
DO $$ DECLARE granted record; BEGIN
    FOR granted IN
        SELECT privilege_type, new_table, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role
        FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner))), unnest(ARRAY[
            'onceward.sessions',
            'onceward.messages',
            'onceward.lanes',
            'onceward.timeline',
            'onceward.replicas',
            'onceward.settings',
            'onceward.audit'
        ]::regclass[]) new_table
        WHERE oid = 'onceward.records'::regclass
    LOOP
        EXECUTE format('GRANT %s ON %s TO %s', granted.privilege_type, granted.new_table, granted.role);
    END LOOP;
END $$;
UPDATE onceward.store SET version = 2 WHERE version = 1;
