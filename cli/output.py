"""Data goes to stdout; everything else goes to stderr."""

import os
import sys
from typing import Annotated, TextIO

import msgspec
import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
GREEN, RED, YELLOW, CYAN, BOLD, DIM = "32", "31", "33", "36", "1", "2"


def print_json(value: object) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(msgspec.json.encode(value) + b"\n")


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def uses_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR")


def paint(text: str, style: str, enabled: bool) -> str:
    return f"\x1b[{style}m{text}\x1b[0m" if enabled else text
