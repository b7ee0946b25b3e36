"""The arguments of each tool. Null, and an empty id, mean that an argument was left out."""

from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from ledger.engine.request import Request
from ledger.errors import BadInput
from ledger.format.vocabulary import OutputStream
from transport.mcp.catalog import DEFAULT_WAIT_S, MAX_WAIT_S
from transport.mcp.wire import UNREADABLE

_NULL = Raw(b"null")

Seconds = Annotated[float, Meta(ge=0)]


class NoArguments(Struct, kw_only=True, forbid_unknown_fields=True, gc=False):
    pass


class PlanTarget(NoArguments, kw_only=True):
    plan_id: str | None = None
    session_id: str | None = None


class Wait(PlanTarget, kw_only=True):
    wait_seconds: Seconds | None = None


class Proposal(PlanTarget, kw_only=True):
    command: str | None = None
    cwd: str | None = None
    stdin: str | None = None
    intent: str | None = None
    timeout_seconds: float | None = None
    background: bool | None = None
    interactive: bool | None = None

    def request(self) -> Request:
        if self.command is None:
            raise BadInput('Give a command, such as {"command": "ls"}. Nothing ran.')
        return Request(
            command=self.command,
            cwd=self.cwd,
            stdin=self.stdin or "",
            intent=self.intent or "",
            timeout_seconds=self.timeout_seconds,
            background=bool(self.background),
            interactive=bool(self.interactive),
        )


class RunArguments(Proposal, kw_only=True):
    wait_seconds: Seconds | None = None


class Typing(Wait, kw_only=True):
    text: str | None = None
    eof: bool | None = None


class OutputPage(PlanTarget, kw_only=True):
    stream: OutputStream | None = None
    offset: int | None = None
    limit: Annotated[int, Meta(ge=1)] | None = None
    pattern: str | None = None


Arguments = TypeVar("Arguments", bound=NoArguments)


def parse(raw: Raw, kind: type[Arguments]) -> Arguments:
    try:
        # Models often quote numbers.
        arguments: Arguments = msgspec.json.decode(
            b"{}" if raw == _NULL else raw, type=kind, strict=False
        )
    except UNREADABLE as error:
        raise BadInput(
            f"The arguments are not valid: {str(error)[:200]}. Nothing was done. This tool takes "
            f"{', '.join(kind.__struct_fields__) or 'none'}."
        ) from None
    return arguments


def wait_s(arguments: Wait | RunArguments) -> float:
    asked = arguments.wait_seconds
    return DEFAULT_WAIT_S if asked is None else min(asked, MAX_WAIT_S)
