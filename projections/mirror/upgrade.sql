-- Applied after schema.sql, and by `ledger push --schema-only` to a mirror that 0.1.0 made.
-- Machines of 0.1.0 can still push afterwards, so the version stays 1.

SET LOCAL search_path = pg_catalog, pg_temp;

-- An erasure reaches the earlier events that it lists in its own stream. That may be a plan or
-- another kind of stream, but never one of the four kinds that are kept for good.
CREATE OR REPLACE FUNCTION term_mcp.erased(ledger uuid, from_idx bigint, to_idx bigint)
RETURNS SETOF bigint STABLE BEGIN ATOMIC
    SELECT listed.idx FROM term_mcp.events erasure, LATERAL (
        SELECT e.idx, bool_or(e.type IN (
            'ledger.created.v1', 'settings.recorded.v1', 'session.opened.v1', 'grant.created.v1'
        )) OVER () AS is_kept
        FROM term_mcp.events e
        WHERE e.stream = erasure.stream AND e.ledger = erasure.ledger AND e.idx < erasure.idx
    ) listed
    WHERE erasure.ledger = erased.ledger AND erasure.type = 'plan.erased.v1'
        AND erasure.idx >= from_idx AND erasure.idx < to_idx
        AND NOT listed.is_kept AND (erasure.public -> 'indexes')::jsonb @> to_jsonb(listed.idx);
END;

COMMENT ON SCHEMA term_mcp IS 'Erases any stream';
