"""AUDIT_LOG: a file that also gets each receipt as a line."""

from ledger.engine import Engine
from ledger.settings import Settings


def new_engine(settings: Settings) -> Engine:
    """The engine that every interface uses."""
    return Engine(settings)
