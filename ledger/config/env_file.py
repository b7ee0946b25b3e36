"""Reads a settings file in dotenv syntax."""

import difflib
import io
import os
from collections.abc import Collection
from pathlib import Path

from dotenv.parser import parse_stream

from ledger.errors import BadInput
from ledger.files import read_user_text

MAX_ENV_FILE_BYTES = 64 * 1024


def read_settings_file(path: Path, known: Collection[str]) -> dict[str, str]:
    """Other programs' variables are passed over; a near miss of one of ours is an error."""
    text = read_user_text(path, "settings file", MAX_ENV_FILE_BYTES)
    values = {}
    for binding in parse_stream(io.StringIO(text)):
        source = binding.original.string
        line = binding.original.line + source[: len(source) - len(source.lstrip())].count("\n")
        if binding.error or (binding.key is not None and binding.value is None):
            raise BadInput(f"{path}, line {line}: expected NAME=value. Check its = and its quotes.")
        if binding.key is None or binding.value is None:
            continue
        name = binding.key.upper()
        if name not in known and (close := _meant(name, known)):
            raise BadInput(
                f"{path}, line {line}: {name} is not a setting. Did you mean {close[0]}?"
            )
        # As the environment would give it, so that a path means the same in any locale.
        values[name] = os.fsdecode(binding.value.encode())
    return values


def _meant(name: str, known: Collection[str]) -> list[str]:
    spelled = name.replace("-", "_")
    bare = spelled if spelled in known else spelled.removeprefix("TERM_MCP_")
    return difflib.get_close_matches(bare, known, 1, 0.9)
