"""Builds the engine that every interface uses, with AUDIT_LOG attached if it is set."""

from ledger.config.settings import Settings
from ledger.engine.engine import Engine


def new_engine(settings: Settings) -> Engine:
    """The engine that every interface uses."""
    if settings.audit_log is None:
        return Engine(settings)
    from projections.receipts.audit_log import AuditFile

    audit = AuditFile(settings.term_mcp_home, settings.workspace_root, settings.audit_log)
    # The engine checks the workspace first, so that a bad one leaves no file behind.
    engine = Engine(settings, on_settled=audit.catch_up)
    audit.begin()
    return engine
