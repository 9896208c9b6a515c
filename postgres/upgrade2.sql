-- Takes Onceward's schema from version 1 to version 2. Apply it in one transaction.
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
        SELECT privilege_type, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role
        FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner))) WHERE oid = 'onceward.records'::regclass
    LOOP
        EXECUTE format('GRANT %s ON onceward.settings, onceward.audit TO %s', granted.privilege_type, granted.role);
    END LOOP;
END $$;
UPDATE onceward.store SET version = 2 WHERE version = 1;
