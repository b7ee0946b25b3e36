"""Data goes to stdout; everything else goes to stderr."""

import os
import sys
from typing import Annotated, TextIO

import msgspec
import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def print_json(value: object) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(msgspec.json.encode(value) + b"\n")


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def uses_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR")
