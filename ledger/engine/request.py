"""What a caller asks for."""

from msgspec import Struct

from ledger.format.bodies import Draft, Origin, UndoTerms
from ledger.text import original


class Request(Struct, frozen=True, kw_only=True):
    command: str
    cwd: str | None = None
    stdin: str = ""
    # Why, in words.
    intent: str = ""
    timeout_seconds: float | None = None
    # At most MAX_OUTPUT_BYTES.
    max_output_bytes: int | None = None
    literal_globs: bool = False
    background: bool = False
    interactive: bool = False
    origin: Origin | None = None
    # Made by `ledger.engine.history.undo.undo_request`.
    undo: UndoTerms | None = None

    @classmethod
    def from_draft(cls, draft: Draft) -> "Request":
        return cls(
            command=original(draft.command),
            cwd=original(draft.cwd),
            stdin=original(draft.stdin),
            timeout_seconds=draft.timeout_ms / 1000 or None,
            max_output_bytes=draft.max_output_bytes,
            literal_globs=draft.literal_globs,
            background=draft.background,
            interactive=draft.interactive,
            undo=draft.undo,
        )
