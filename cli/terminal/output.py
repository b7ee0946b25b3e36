"""Data goes to stdout; everything else goes to stderr."""

import json
import os
import sys
from typing import Annotated, BinaryIO, TextIO

import msgspec
import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
GREEN, RED, YELLOW, CYAN, BOLD, DIM = "32", "31", "33", "36", "1", "2"
STATUS_STYLES = {
    "succeeded": GREEN,
    "recorded": DIM,
    **dict.fromkeys(("failed", "timed_out", "blocked", "denied", "lost"), RED),
}


class EscapedJson:
    """JSON may hold C1 and bidi controls as they are. A terminal gets the same JSON, escaped."""

    def __init__(self, terminal: BinaryIO) -> None:
        self._terminal = terminal

    def write(self, line: bytes) -> None:
        shown = (c if c.isprintable() or c == "\n" else json.dumps(c)[1:-1] for c in line.decode())
        self._terminal.write("".join(shown).encode())


def print_json(value: object) -> None:
    sys.stdout.flush()
    out = EscapedJson(sys.stdout.buffer) if sys.stdout.isatty() else sys.stdout.buffer
    out.write(msgspec.json.encode(value) + b"\n")


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def uses_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR")


def paint(text: str, style: str, enabled: bool) -> str:
    return f"\x1b[{style}m{text}\x1b[0m" if enabled else text
