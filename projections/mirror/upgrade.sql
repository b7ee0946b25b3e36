-- Applied after schema.sql, and by `ledger push --schema-only` to a mirror that 0.1.0 made.
-- Machines of 0.1.0 can still push afterwards, so the version stays 1.

SET LOCAL search_path = pg_catalog, pg_temp;

-- An erasure reaches the earlier events that it lists in its own stream. That may be a plan or
-- another kind of stream, but never one of the four kinds that are kept for good.
CREATE OR REPLACE FUNCTION term_mcp.erased(ledger uuid, from_idx bigint, to_idx bigint)
RETURNS SETOF bigint STABLE BEGIN ATOMIC
    SELECT listed.idx FROM term_mcp.events erasure, LATERAL (
        SELECT e.idx, bool_or(e.type IN (
            'ledger.created.v1', 'settings.recorded.v1', 'session.opened.v1'
        ) OR starts_with(e.type, 'grant.')) OVER () AS is_kept
        FROM term_mcp.events e
        WHERE e.stream = erasure.stream AND e.ledger = erasure.ledger AND e.idx < erasure.idx
    ) listed
    WHERE erasure.ledger = erased.ledger AND erasure.type = 'plan.erased.v1'
        AND erasure.idx >= from_idx AND erasure.idx < to_idx
        AND NOT listed.is_kept AND (erasure.public -> 'indexes')::jsonb @> to_jsonb(listed.idx);
END;

-- A view that is replaced can gain columns only at its end.
CREATE OR REPLACE VIEW term_mcp.runs AS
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
    term_mcp.field(draft.private, 'workspace') AS workspace,
    term_mcp.whole(ending.public ->> 'connections') AS connections,
    term_mcp.whole(ending.public ->> 'sent_bytes') AS sent_bytes,
    term_mcp.whole(ending.public ->> 'received_bytes') AS received_bytes,
    term_mcp.field(outcome.private, 'destinations') AS destinations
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
LEFT JOIN term_mcp.bodies outcome ON (outcome.ledger, outcome.idx) = (l.id, at.ending)
WHERE started.type = 'run.started.v1';

CREATE INDEX IF NOT EXISTS observed ON term_mcp.events (term_mcp.moment(public))
WHERE type = 'change.observed.v1';

CREATE OR REPLACE VIEW term_mcp.edits AS
SELECT
    l.machine,
    l.origin,
    edit.stream AS edit_id,
    edit.public ->> 'session_id' AS session_id,
    term_mcp.moment(edit.public) AS reported_at,
    coalesce(term_mcp.whole(edit.public ->> 'source'), 0) AS files_changed,
    term_mcp.field(manifest.private, 'actor') AS host,
    term_mcp.field(manifest.private, 'tool') AS tool,
    term_mcp.field(manifest.private, 'workspace') AS workspace,
    term_mcp.field(manifest.private, 'files') AS files
FROM term_mcp.events edit
JOIN term_mcp.ledgers l ON l.id = edit.ledger AND edit.idx < l.signed_size
LEFT JOIN term_mcp.bodies manifest ON (manifest.ledger, manifest.idx) = (l.id, edit.idx)
WHERE edit.type = 'change.observed.v1' AND edit.public ->> 'cause' = 'edit';

-- The database's default privileges may have given the new view to others than auditors.
DO $$
DECLARE
    grantee text;
BEGIN
    FOR grantee IN
        SELECT CASE a.grantee WHEN 0 THEN 'PUBLIC' ELSE a.grantee::regrole::text END
        FROM pg_class c, aclexplode(c.relacl) a
        WHERE c.oid = 'term_mcp.edits'::regclass AND a.grantee <> c.relowner
    LOOP
        EXECUTE format('REVOKE ALL ON term_mcp.edits FROM %s', grantee);
    END LOOP;
    IF to_regrole('term_mcp_auditor') IS NOT NULL THEN
        GRANT SELECT ON term_mcp.edits TO term_mcp_auditor;
    END IF;
END $$;

COMMENT ON SCHEMA term_mcp IS 'Erases any stream';
