-- The team mirror, version 1.
--
-- A machine may be hostile: it holds its own key and can send any SQL. So its role gets INSERT on
-- two tables, whose triggers admit only an extension of its own ledger, and three functions. It
-- can read no table. PostgreSQL has neither BLAKE3 nor Ed25519, so hashes, signatures and the
-- lifecycle are left to `fleet verify`; nothing that would fail there can be taken back.
--
-- Row security is not used because COPY FROM refuses a table that has it.

SET LOCAL search_path = pg_catalog, pg_temp;
CREATE SCHEMA term_mcp;

CREATE FUNCTION term_mcp.version() RETURNS integer IMMUTABLE RETURN 1;

CREATE TABLE term_mcp.ledgers (
    -- Random, and told only to its machine. Otherwise another machine could learn a ledger's size
    -- from a duplicate-key error, or stall its pushes with a row that it never commits.
    id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    origin text NOT NULL UNIQUE GENERATED ALWAYS AS (split_part(key, '+', 1)) STORED,
    key text NOT NULL CHECK (key ~ '^term-mcp/[0-9a-f]{32}\+[0-9a-f]{8}\+[A-Za-z0-9+/]{44}$'),
    machine text NOT NULL,
    -- Events held; those of them that a checkpoint covers; those whose private bodies were sent.
    size bigint NOT NULL DEFAULT 0,
    signed_size bigint NOT NULL DEFAULT 0,
    private_size bigint NOT NULL DEFAULT 0,
    first_push timestamptz NOT NULL DEFAULT now(),
    last_push timestamptz NOT NULL DEFAULT now()
);

CREATE DOMAIN term_mcp.note AS text CHECK (octet_length(VALUE) <= 1000);

-- A checkpoint arrives ahead of its events, so an interrupted push is already bound to it.
CREATE TABLE term_mcp.checkpoints (
    ledger uuid NOT NULL REFERENCES term_mcp.ledgers,
    size bigint NOT NULL CHECK (size > 0),
    note term_mcp.note NOT NULL,
    received_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    PRIMARY KEY (ledger, size)
);

CREATE TABLE term_mcp.forks (
    ledger uuid NOT NULL REFERENCES term_mcp.ledgers,
    held_note term_mcp.note NOT NULL,
    offered_note term_mcp.note NOT NULL,
    offered_key term_mcp.note NOT NULL,
    refused_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    PRIMARY KEY (ledger, offered_note)
);

CREATE TABLE term_mcp.events (
    ledger uuid NOT NULL,
    idx bigint NOT NULL,
    hash bytea NOT NULL CHECK (octet_length(hash) = 32),
    -- Unlike jsonb, json keeps the bytes that were hashed. The check bounds its nesting, so that
    -- what could be parsed here can be parsed in any query.
    public json NOT NULL CHECK (
        octet_length(public::text) < 1000
        OR length(public::text) - length(translate(public::text, '[{', '')) < 500
    ),
    type text COLLATE "C" NOT NULL GENERATED ALWAYS AS (public ->> 'type') STORED,
    stream text COLLATE "C" NOT NULL GENERATED ALWAYS AS (public ->> 'stream') STORED,
    PRIMARY KEY (ledger, idx)
);

CREATE TABLE term_mcp.bodies (
    ledger uuid NOT NULL,
    idx bigint NOT NULL,
    private text NOT NULL,
    PRIMARY KEY (ledger, idx)
);

-- These three give NULL for nonsense, so that one machine cannot break everyone's dashboard.
CREATE FUNCTION term_mcp.whole(digits text) RETURNS bigint IMMUTABLE
RETURN CASE WHEN digits ~ '^-?[0-9]{1,14}$' THEN digits::bigint END;

CREATE FUNCTION term_mcp.moment(public json) RETURNS timestamptz IMMUTABLE
RETURN to_timestamp(term_mcp.whole(public ->> 'at_ms') / 1000.0);

CREATE FUNCTION term_mcp.field(private text, name text) RETURNS text IMMUTABLE STRICT
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- PostgreSQL's text cannot hold the NUL that a command's stdin can.
    RETURN replace(replace(private, E'\\\\', E'\\u005c'), E'\\u0000', E'\\ufffd')::json ->> name;
EXCEPTION WHEN data_exception OR program_limit_exceeded THEN
    RETURN NULL;
END $$;

CREATE INDEX events_by_stream ON term_mcp.events (stream, ledger);
CREATE INDEX erasures ON term_mcp.events (ledger, idx) WHERE type = 'plan.erased.v1';
CREATE INDEX starts ON term_mcp.events (term_mcp.moment(public)) WHERE type = 'run.started.v1';

-- An erasure reaches only the events that it lists, and only earlier ones of its own plan.
CREATE FUNCTION term_mcp.erased(ledger uuid, from_idx bigint, to_idx bigint) RETURNS SETOF bigint
STABLE BEGIN ATOMIC
    SELECT listed.idx FROM term_mcp.events erasure, LATERAL (
        SELECT e.idx, bool_or(e.type = 'intent.stated.v1') OVER () AS is_plan
        FROM term_mcp.events e
        WHERE e.stream = erasure.stream AND e.ledger = erasure.ledger AND e.idx < erasure.idx
    ) listed
    WHERE erasure.ledger = erased.ledger AND erasure.type = 'plan.erased.v1'
        AND erasure.idx >= from_idx AND erasure.idx < to_idx
        AND listed.is_plan AND (erasure.public -> 'indexes')::jsonb @> to_jsonb(listed.idx);
END;

-- The caller's own ledger, locked until the transaction ends. SET ROLE cannot change session_user.
CREATE FUNCTION term_mcp.own(ledger uuid) RETURNS term_mcp.ledgers
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    held term_mcp.ledgers;
BEGIN
    SELECT * INTO held FROM term_mcp.ledgers WHERE id = ledger AND machine = session_user
    FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RAISE 'this ledger is pushed by another role, and only that role can add to it';
    END IF;
    RETURN held;
END $$;

-- Pins the key and the role of a new origin, then says where the ledger stands.
CREATE FUNCTION term_mcp.open_ledger(
    offered_key text,
    OUT id uuid, OUT key text, OUT size bigint, OUT private_size bigint,
    OUT head bytea, OUT note text
) LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    held term_mcp.ledgers;
BEGIN
    INSERT INTO term_mcp.ledgers (key, machine) VALUES (offered_key, session_user)
    ON CONFLICT (origin) DO NOTHING;
    held := term_mcp.own(
        (SELECT l.id FROM term_mcp.ledgers l WHERE l.origin = split_part(offered_key, '+', 1))
    );
    SELECT held.id, held.key, held.size, held.private_size INTO id, key, size, private_size;
    SELECT e.hash INTO head FROM term_mcp.events e
    WHERE e.ledger = held.id AND e.idx = held.size - 1;
    SELECT c.note INTO note FROM term_mcp.checkpoints c
    WHERE c.ledger = held.id ORDER BY c.size DESC LIMIT 1;
END $$;

CREATE FUNCTION term_mcp.add_checkpoint(ledger_id uuid, offered text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    held term_mcp.ledgers := term_mcp.own(ledger_id);
    offered_size bigint := split_part(offered, E'\n', 2);
    newest term_mcp.checkpoints;
BEGIN
    SELECT * INTO newest FROM term_mcp.checkpoints
    WHERE ledger = held.id ORDER BY size DESC LIMIT 1;
    IF NOT FOUND OR offered <> newest.note THEN
        IF split_part(offered, E'\n', 1) <> held.origin OR offered_size <= newest.size THEN
            RAISE 'a checkpoint must be of this ledger, and larger than the one before';
        END IF;
        INSERT INTO term_mcp.checkpoints (ledger, size, note)
        VALUES (held.id, offered_size, offered);
    END IF;
    UPDATE term_mcp.ledgers SET last_push = clock_timestamp() WHERE id = held.id;
END $$;

CREATE FUNCTION term_mcp.add_fork(ledger_id uuid, offered text, key text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM term_mcp.own(ledger_id);
    INSERT INTO term_mcp.forks (ledger, held_note, offered_note, offered_key)
    SELECT ledger, note, offered, key FROM term_mcp.checkpoints WHERE ledger = ledger_id
    ORDER BY size DESC LIMIT 1
    ON CONFLICT DO NOTHING;
END $$;

-- Statistics lag far behind a bulk load, so the triggers are held to their indexes.
CREATE FUNCTION term_mcp.admit_events() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off
SET jit = off AS $$
DECLARE
    batch record;
    held term_mcp.ledgers;
    covered bigint;
BEGIN
    FOR batch IN
        SELECT ledger, min(idx) AS start, max(idx) + 1 AS size, count(*) FROM added GROUP BY ledger
    LOOP
        held := term_mcp.own(batch.ledger);
        IF batch.start <> held.size OR batch.size <> held.size + batch.count THEN
            RAISE 'events must follow on from index % without a gap', held.size;
        END IF;
        IF NOT EXISTS (
            SELECT FROM term_mcp.checkpoints WHERE ledger = held.id AND size >= batch.size
        ) THEN
            RAISE 'events must come with a checkpoint that covers them';
        END IF;
        SELECT coalesce(max(size), 0) INTO covered FROM term_mcp.checkpoints
        WHERE ledger = held.id AND size <= batch.size;
        UPDATE term_mcp.ledgers SET size = batch.size, signed_size = covered WHERE id = held.id;
        -- Only now is the erasure among the events that `fleet verify` and `fleet replay` read.
        DELETE FROM term_mcp.bodies WHERE ledger = held.id
            AND idx = ANY (ARRAY(SELECT term_mcp.erased(held.id, held.signed_size, covered)));
    END LOOP;
    RETURN NULL;
END $$;

CREATE FUNCTION term_mcp.admit_bodies() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off
SET jit = off AS $$
DECLARE
    batch record;
    held term_mcp.ledgers;
BEGIN
    FOR batch IN
        SELECT ledger, min(idx) AS start, max(idx) + 1 AS size FROM added GROUP BY ledger
    LOOP
        held := term_mcp.own(batch.ledger);
        IF batch.start < held.private_size OR batch.size > held.signed_size THEN
            RAISE 'private bodies must come in order, and after their events';
        END IF;
        IF EXISTS (
            SELECT FROM term_mcp.erased(held.id, batch.start, held.signed_size) gone
            JOIN added ON added.ledger = held.id AND added.idx = gone
        ) THEN
            RAISE 'an erased private body cannot be sent again';
        END IF;
        UPDATE term_mcp.ledgers SET private_size = batch.size WHERE id = held.id;
    END LOOP;
    RETURN NULL;
END $$;

CREATE TRIGGER admit AFTER INSERT ON term_mcp.events REFERENCING NEW TABLE AS added
FOR EACH STATEMENT EXECUTE FUNCTION term_mcp.admit_events();
CREATE TRIGGER admit AFTER INSERT ON term_mcp.bodies REFERENCING NEW TABLE AS added
FOR EACH STATEMENT EXECUTE FUNCTION term_mcp.admit_bodies();

-- Whether a role could get round all of the above.
CREATE FUNCTION term_mcp.can_rewrite(machine text) RETURNS boolean STABLE
RETURN EXISTS (
    SELECT FROM pg_roles r, pg_class c
    WHERE r.rolname = machine AND c.relnamespace = to_regnamespace('term_mcp') AND c.relkind = 'r'
        AND (pg_has_role(r.oid, c.relowner, 'MEMBER')
            OR has_table_privilege(r.oid, c.oid, 'DELETE, TRUNCATE, TRIGGER')
            OR has_any_column_privilege(r.oid, c.oid, 'UPDATE')
            OR pg_has_role(r.oid, 'pg_database_owner', 'MEMBER')
            -- Before version 16, such a role can join almost any other.
            OR (r.rolcreaterole AND current_setting('server_version_num')::integer < 160000))
);

CREATE VIEW term_mcp.runs AS
SELECT
    l.machine,
    l.origin,
    started.stream AS plan_id,
    intent.public ->> 'session_id' AS session_id,
    term_mcp.moment(started.public) AS started_at,
    term_mcp.moment(ending.public) AS finished_at,
    CASE ending.type
        WHEN 'run.finished.v1' THEN ending.public ->> 'status'
        WHEN 'run.lost.v1' THEN 'lost'
        ELSE 'running'
    END AS status,
    term_mcp.whole(ending.public ->> 'exit_code') AS exit_code,
    term_mcp.whole(ending.public ->> 'duration_ms') AS duration_ms,
    term_mcp.whole(ending.public ->> 'files_changed') AS files_changed,
    terms.public ->> 'mode' AS mode,
    decision.public ->> 'kind' AS kind,
    decision.public ->> 'risk' AS risk,
    started.public ->> 'sandbox' AS sandbox,
    started.public ->> 'channel' AS channel,
    approval.public ->> 'channel' AS approved_through,
    term_mcp.field(draft.private, 'command') AS command,
    term_mcp.field(draft.private, 'workspace') AS workspace
FROM term_mcp.events started
JOIN term_mcp.ledgers l ON l.id = started.ledger AND started.idx < l.signed_size
CROSS JOIN LATERAL (
    -- Whatever a machine appends to the plan later cannot change what a run shows.
    SELECT
        max(e.idx) FILTER (WHERE e.type = 'intent.stated.v1') AS intent,
        max(e.idx) FILTER (WHERE e.type = 'plan.drafted.v1') AS terms,
        max(e.idx) FILTER (WHERE e.type = 'policy.decided.v1') AS decision,
        max(e.idx) FILTER (WHERE e.type = 'approval.granted.v1') AS approval,
        min(e.idx) FILTER (WHERE e.idx > started.idx) AS ending
    FROM term_mcp.events e
    WHERE e.stream = started.stream AND e.ledger = started.ledger AND e.idx < l.signed_size
        AND (e.idx < started.idx OR e.type IN ('run.finished.v1', 'run.lost.v1'))
) at
LEFT JOIN term_mcp.events intent ON (intent.ledger, intent.idx) = (l.id, at.intent)
LEFT JOIN term_mcp.events terms ON (terms.ledger, terms.idx) = (l.id, at.terms)
LEFT JOIN term_mcp.events decision ON (decision.ledger, decision.idx) = (l.id, at.decision)
LEFT JOIN term_mcp.events approval
    ON (approval.ledger, approval.idx) = (l.id, at.approval) AND at.approval > at.terms
LEFT JOIN term_mcp.events ending ON (ending.ledger, ending.idx) = (l.id, at.ending)
LEFT JOIN term_mcp.bodies draft ON (draft.ledger, draft.idx) = (l.id, at.terms)
WHERE started.type = 'run.started.v1';

-- Runs with its caller's rights, so that an administrator can call it if the creator could not.
CREATE PROCEDURE term_mcp.set_up_roles()
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF to_regrole('term_mcp_machine') IS NULL THEN
        CREATE ROLE term_mcp_machine;
    END IF;
    IF to_regrole('term_mcp_auditor') IS NULL THEN
        CREATE ROLE term_mcp_auditor;
    END IF;
    GRANT USAGE ON SCHEMA term_mcp TO term_mcp_machine, term_mcp_auditor;
    GRANT EXECUTE ON FUNCTION
        term_mcp.version, term_mcp.whole, term_mcp.moment, term_mcp.can_rewrite
        TO term_mcp_machine, term_mcp_auditor;
    GRANT INSERT ON term_mcp.events, term_mcp.bodies TO term_mcp_machine;
    GRANT EXECUTE ON FUNCTION term_mcp.open_ledger, term_mcp.add_checkpoint, term_mcp.add_fork
        TO term_mcp_machine;
    GRANT SELECT ON ALL TABLES IN SCHEMA term_mcp TO term_mcp_auditor;
    GRANT EXECUTE ON FUNCTION term_mcp.field, term_mcp.erased TO term_mcp_auditor;
END $$;

-- Everyone may call a new routine, and the database's default privileges may give away more.
DO $$
DECLARE
    grantee text;
BEGIN
    FOR grantee IN
        SELECT 'PUBLIC' UNION
        SELECT a.grantee::regrole::text FROM pg_default_acl d, aclexplode(d.defaclacl) a
        WHERE a.grantee <> 0 AND pg_get_userbyid(a.grantee) <> current_user
    LOOP
        EXECUTE format(
            'REVOKE ALL ON ALL ROUTINES IN SCHEMA term_mcp FROM %1$s;'
            'REVOKE ALL ON ALL TABLES IN SCHEMA term_mcp FROM %1$s;'
            'REVOKE ALL ON SCHEMA term_mcp FROM %1$s', grantee);
    END LOOP;
END $$;

DO $$
BEGIN
    CALL term_mcp.set_up_roles();
EXCEPTION WHEN insufficient_privilege THEN
    -- The creator may not make roles. The mirror is its alone until an administrator does.
END $$;
