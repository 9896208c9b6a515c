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
-- Each role gets the rights on the new tables that it has on the records.
DO $$ DECLARE granted record; BEGIN
    FOR granted IN
        SELECT privilege_type, new_table, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role
        FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner))), unnest(ARRAY[
            'onceward.settings',
            'onceward.audit'
        ]::regclass[]) new_table
        WHERE oid = 'onceward.records'::regclass
    LOOP
        EXECUTE format('GRANT %s ON %s TO %s', granted.privilege_type, granted.new_table, granted.role);
    END LOOP;
END $$;
UPDATE onceward.store SET version = 2 WHERE version = 1;
