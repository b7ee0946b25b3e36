"""Asking before a change."""

import sys
from typing import Annotated

import typer

from cli.terminal.output import say
from ledger.errors import BadInput, Problem
from ledger.text import visible

YesFlag = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]


def confirm(question: str, yes: bool) -> None:
    if yes:
        return
    if not sys.stdin.isatty():
        raise BadInput("This asks first, and there is no terminal to ask on. Add --yes to go on.")
    say(f"{visible(question)} [y/N]")
    if sys.stdin.buffer.readline().strip().lower() not in (b"y", b"yes"):
        raise Problem("Nothing was changed.")
