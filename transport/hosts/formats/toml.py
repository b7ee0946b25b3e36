"""TOML, through tomlkit."""

from functools import reduce
from operator import getitem
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import InlineTable

from transport.hosts.formats import Place

EMPTY = ""


def load(text: str) -> Any:
    try:
        return tomlkit.parse(text).unwrap()
    except TOMLKitError as error:
        raise ValueError(str(error)) from error


def put(text: str, place: Place, value: object) -> str:
    document: Any = tomlkit.parse(text)
    parent = reduce(getitem, place[:-1], document)
    if isinstance(parent, list) and place[-1] == len(parent):
        parent.append(value)
    elif isinstance(parent, InlineTable) and isinstance(value, dict):
        parent[str(place[-1])] = inline = tomlkit.inline_table()
        inline.update(value)
    else:
        parent[place[-1]] = value
    return tomlkit.dumps(document)


def remove(text: str, place: Place) -> str:
    document: Any = tomlkit.parse(text)
    parent = reduce(getitem, place[:-1], document)
    del parent[place[-1]]
    # The blank line that set off the last table goes with it.
    return tomlkit.dumps(document).rstrip("\n") + text[len(text.rstrip("\n")) :]
