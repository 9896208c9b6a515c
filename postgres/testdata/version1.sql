-- A database as schema version 1 left it. Never regenerate or edit this file.

-- Onceward's schema, version 1. Apply it in one transaction.
CREATE SCHEMA IF NOT EXISTS onceward;

-- One row. Store time is the server's clock in Unix nanoseconds, plus clock_offset.
CREATE TABLE onceward.store (
    single       boolean PRIMARY KEY DEFAULT true CHECK (single),
    id           uuid    NOT NULL DEFAULT gen_random_uuid(),
    version      integer NOT NULL,
    clock_offset bigint  NOT NULL DEFAULT 0
);
INSERT INTO onceward.store (version) VALUES (1);

-- Revisions are fencing tokens. Never restart this sequence, or give it a cache.
CREATE SEQUENCE onceward.revisions;

-- state is 1 running, 2 completed, 3 failed, 4 retryable or 5 unknown.
-- since and due are in store time.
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

INSERT INTO onceward.leases (id, renewed, length) VALUES (4942187272218070847, '2026-01-01 00:00:00+00', '01:00:00');
INSERT INTO onceward.receipts (writer, number, written, results) VALUES (3633438415573791974, 18, '2026-12-26 04:36:59.422592+00', '{18}');
INSERT INTO onceward.records (revision, since, due, lease, checksum, state, scope, key, data) VALUES (2, 1798259819410374197, 1798346219410374197, NULL, 865080698, 2, '\x61636d65', '\x636f6d706c65746564', '\x00a0c420e08b99e73e98476025bdb739ca4928f478e3c4848d3bdec3d344c7c65a6c9359ac6f702d636f6d706c6574656401cf00004e94914f0000ce006280c2ccc981a84c6f636174696f6e91a92f6f72646572732f31c4066d61646500ff');
INSERT INTO onceward.records (revision, since, due, lease, checksum, state, scope, key, data) VALUES (4, 1798259819412138691, 1798346219412138691, NULL, 1965509512, 2, '\x61636d65', '\x6b00ff', '\x10a0c420e08b99e73e98476025bdb739ca4928f478e3c4848d3bdec3d344c7c65a6c9359c410dae8a540c83f477e978dd8732f0b773601cf00004e94914f0000ce0008c10cccc981a84c6f636174696f6e91a92f6f72646572732f31c4066d61646500ff');
INSERT INTO onceward.records (revision, since, due, lease, checksum, state, scope, key, data) VALUES (6, 1798259819413389388, 1798346219413389388, NULL, 1028007395, 2, '\x61636d65', '\x676f6e65', '\x11a0c420e08b99e73e98476025bdb739ca4928f478e3c4848d3bdec3d344c7c65a6c9359c410c1eb852b29bd444da55eb2d04377c2c301cf00004e94914f0000ce0006f036ccc981a84c6f636174696f6e91a92f6f72646572732f31');
INSERT INTO onceward.records (revision, since, due, lease, checksum, state, scope, key, data) VALUES (8, 1798259819414617983, 1798346219414617983, NULL, -441567303, 3, '\x61636d65', '\x6661696c6564', '\x10a0c420e08b99e73e98476025bdb739ca4928f478e3c4848d3bdec3d344c7c65a6c9359c410109a985c45e5492db091af0d7ed64c4a01cf00004e94914f0000ce00070896cd019280c08080000000a86465636c696e656401');
INSERT INTO onceward.records (revision, since, due, lease, checksum, state, scope, key, data) VALUES (10, 1798259819415643203, 1798346219415643203, NULL, -1704123220, 4, '\x61636d65', '\x726574727961626c65', '\x10a0c420e08b99e73e98476025bdb739ca4928f478e3c4848d3bdec3d344c7c65a6c9359c410bc76b25819b1401cb78804f244fc8d9401cf00004e94914f0000ce000690350080c0808000cf000935690742000000a46275737901');
INSERT INTO onceward.records (revision, since, due, lease, checksum, state, scope, key, data) VALUES (13, 1798259819419724547, 1800851819419724547, NULL, -81636626, 5, '\x61636d65', '\x756e6b6e6f776e', '\x18a0c420e08b99e73e98476025bdb739ca4928f478e3c4848d3bdec3d344c7c65a6c9359c410d5126f395c43472c8a22d9cf64c46ccd01cf00004e94914f0000ce00350fa50080c08081a6636861726765a463685f3100cf00093569074200000ba974696d6564206f757401');
INSERT INTO onceward.records (revision, since, due, lease, checksum, state, scope, key, data) VALUES (14, 1798259819420837439, 1798260119420837439, 4942187272218070847, 364935573, 1, '\x61636d65', '\x72756e6e696e67', '\x12a0c420e08b99e73e98476025bdb739ca4928f478e3c4848d3bdec3d344c7c65a6c9359c4105106d417ef9c40b68e230a94d8e886f701cf00004e94914f0000010080c0808000cf0009356907420000');
INSERT INTO onceward.records (revision, since, due, lease, checksum, state, scope, key, data) VALUES (15, 1798259819421421210, 1798260119421421210, 4942187272218070847, -1202486586, 1, '\x61636d65', '\x72756e6e696e672c20756e6d61726b6564', '\x16a0c420e08b99e73e98476025bdb739ca4928f478e3c4848d3bdec3d344c7c65a6c9359c410d37e87ca4272431db36be6512d28ecdc01cf00004e94914f0000010080c0808000cf0009356907420000');
INSERT INTO onceward.records (revision, since, due, lease, checksum, state, scope, key, data) VALUES (18, 1798259819422545589, 1798346219422545589, NULL, 327484645, 2, '\x61636d65', '\x7265736f6c766564', '\x18a0c420e08b99e73e98476025bdb739ca4928f478e3c4848d3bdec3d344c7c65a6c9359c410f23032d22d1548da8d0eaa7c852a53d101cf00004e94914f0000ce000998900080c08080000000a96162616e646f6e6564ce000623c4a86f70657261746f72ae61736b6564207468652062616e6b01');
INSERT INTO onceward.turns (began, lease, number, scope, key) VALUES (1798259819424531634, NULL, 1, '\x', '\x7377656570');
SELECT pg_catalog.setval('onceward.revisions', 18, true);
