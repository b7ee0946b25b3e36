"""A person's answers and controls, from a process that runs nothing. These only append."""

from operator import methodcaller

from ledger.config.settings import Settings
from ledger.engine import grants
from ledger.engine.reasons import redacted_reason
from ledger.plan.actions import (
    Approve,
    Caller,
    Cancel,
    Deny,
    Expire,
    Pause,
    Resume,
)
from ledger.plan.plan_events import Story
from ledger.store.writer import Writer


class Desk:
    def __init__(self, settings: Settings, by: Caller) -> None:
        self._settings = settings
        self._by = by

    def approve(self, plan_id: str, approval_id: str, remember_ms: int | None = None) -> Story:
        command = Approve(self._by, approval_id)
        with self._writer() as writer:
            return writer.transact(lambda t: grants.approve(t, plan_id, command, remember_ms))

    def deny(self, plan_id: str, approval_id: str, reason: str = "") -> Story:
        reason = redacted_reason(self._settings, plan_id, reason)
        return self._act(plan_id, Deny(self._by, approval_id, reason))

    def cancel(self, plan_id: str, reason: str = "") -> Story:
        return self._act(
            plan_id, Cancel(self._by, redacted_reason(self._settings, plan_id, reason))
        )

    def pause(self, plan_id: str) -> Story:
        return self._act(plan_id, Pause(self._by))

    def resume(self, plan_id: str) -> Story:
        return self._act(plan_id, Resume(self._by))

    def expire(self, plan_ids: list[str]) -> None:
        with self._writer() as writer:
            writer.commit([methodcaller("act", plan_id, Expire()) for plan_id in plan_ids])

    def revoke(self, grant_id: str) -> None:
        with self._writer() as writer:
            writer.transact(lambda t: grants.revoke(t, grant_id, self._by))

    def _act(self, plan_id: str, command: Deny | Cancel | Pause | Resume) -> Story:
        with self._writer() as writer:
            return writer.transact(lambda t: t.act(plan_id, command))

    def _writer(self) -> Writer:
        return Writer(self._settings.term_mcp_home)
