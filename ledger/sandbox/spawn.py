"""What running a line asks of the launcher."""

from collections.abc import Sequence
from typing import Literal, Protocol

from msgspec import Struct

from ledger.format.vocabulary import OutputStream


class Redirect(Struct, frozen=True):
    """Applied in order, after the pipes, inside the sandbox."""

    fd: int
    action: Literal["read", "write", "append", "duplicate", "data"]
    # A path; a descriptor to duplicate; or the bytes of a heredoc.
    target: str | int | bytes


class Spawn(Struct, frozen=True, kw_only=True):
    program: str
    argv: tuple[str, ...]
    cwd: str
    # Set on top of the job's environment.
    variables: tuple[tuple[str, str], ...] = ()
    redirects: tuple[Redirect, ...] = ()


class PipelineEnd(Struct, frozen=True):
    # One for each spawn; -N for death by signal N.
    exit_codes: tuple[int, ...]
    captured: bytes = b""


class Runner(Protocol):
    @property
    def stopped(self) -> bool:
        """True after a cancel or a timeout: start nothing more."""

    async def pipeline(self, spawns: Sequence[Spawn], *, capture_bytes: int = 0) -> PipelineEnd:
        """Run the spawns joined by pipes and wait for all of them.

        With `capture_bytes`, the last one's stdout comes back in `captured`, cut to that many
        bytes and unredacted, instead of joining the command's output.
        """

    def emit(self, stream: OutputStream, data: bytes) -> None:
        """Add to the command's output, as a shell does for its own messages."""
