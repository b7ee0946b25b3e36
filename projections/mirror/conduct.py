"""Under what conditions each machine ran its commands lately, as its ledger states them."""

from collections.abc import Sequence

from projections.display.amounts import counted
from projections.mirror.connection import Mirror
from projections.mirror.fleet import Mirrored

RECENT_DAYS = 30
# An undo starts no process, so it has no sandbox to lack.
_RUNS = f"""
WITH by_engine AS (
    SELECT ledger, public ->> 'engine' AS engine, count(*) AS runs, count(*) FILTER (
        WHERE public ->> 'sandbox' <> 'full' AND NOT EXISTS (
            SELECT FROM term_mcp.events terms
            WHERE terms.stream = started.stream AND terms.ledger = started.ledger
                AND terms.type = 'plan.drafted.v1'
                AND position('"undo"' IN terms.public ->> 'requires') > 0
        )
    ) AS weak
    FROM term_mcp.events started
    WHERE type = 'run.started.v1'
        AND term_mcp.moment(public) > now() - interval '{RECENT_DAYS} days'
    GROUP BY 1, 2
)
SELECT ledger, sum(runs)::bigint, sum(weak)::bigint, coalesce(sum(runs) FILTER (WHERE NOT EXISTS (
    SELECT FROM term_mcp.events settings
    WHERE settings.stream = by_engine.engine COLLATE "C" AND settings.ledger = by_engine.ledger
        AND settings.type = 'settings.recorded.v1'
        AND settings.public ->> 'administrator_policy' <> ''
)), 0)::bigint
FROM by_engine GROUP BY ledger
"""


def add_conduct(mirror: Mirror, ledgers: Sequence[Mirrored]) -> bool:
    """Count each ledger's recent runs, and warn. Returns whether the team has a policy at all.

    Where no machine has the administrator's policy, its absence sets none apart.
    """
    counts = {ledger_id: rest for ledger_id, *rest in mirror.execute(_RUNS)}
    has_policy = any(unmanaged < runs for runs, _, unmanaged in counts.values())
    for ledger in ledgers:
        runs, weak, unmanaged = counts.get(ledger.id, (0, 0, 0))
        ledger.recent_runs = {"all": runs, "weakly_confined": weak, "unmanaged": unmanaged}
        lately = f"of {counted(runs, 'run')} in the last {RECENT_DAYS} days"
        if weak:
            ledger.warnings.append(f"It made {weak:,} {lately} without a full sandbox.")
        if unmanaged and has_policy:
            ledger.warnings.append(
                f"It made {unmanaged:,} {lately} without the administrator's policy."
            )
    return has_policy
