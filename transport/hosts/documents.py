"""Puts our additions into the text of a host's settings file, and takes them out again. Pure."""

import copy
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from importlib import import_module
from operator import getitem
from pathlib import Path
from typing import Any

from ledger.errors import BadInput
from transport.hosts.formats import Place, jsonc
from transport.hosts.known import BLANK, MARK, Addition

ABSENT: Any = object()
_FORMATS = {".json": "jsonc", ".jsonc": "jsonc", ".toml": "toml", ".yml": "yaml_rows"}
_BYTE_ORDER_MARK = "\ufeff"
# In our hook's command line and our plugin's path, whichever release and settings wrote them.
_OUR_COMMAND = re.compile(r"APPROVAL_MODE=.* hook [a-z-]+\b|/term-mcp\.mjs$", re.DOTALL)


class Document:
    """`path` gives the format, and a name for messages. No text means a new file."""

    def __init__(self, path: Path, text: str | None) -> None:
        self._path = path
        self._format = import_module(f"transport.hosts.formats.{_FORMATS[path.suffix]}")
        text = text or ""
        self._mark = _BYTE_ORDER_MARK if text.startswith(_BYTE_ORDER_MARK) else ""
        line_ends = set(re.findall(r"\r\n?|\n", text))
        # Mixed ones stay as they are.
        self._line_end = line_ends.pop() if len(line_ends) == 1 else "\n"
        text = text.removeprefix(self._mark).replace(self._line_end, "\n")
        self._text: str = text if text.strip() else self._format.EMPTY
        with self._naming_the_file():
            self.data = self._format.load(self._text)

    @property
    def text(self) -> str:
        return self._mark + self._text.replace("\n", self._line_end)

    def at(self, place: Place) -> Any:
        """The value under those keys, or ABSENT."""
        value = self.data
        for key in place:
            value = value.get(key, ABSENT) if isinstance(value, dict) else ABSENT
        return value

    def find(self, addition: Addition) -> Place | None:
        """Where the addition stands, perhaps as made for other settings."""
        found = self.at(addition.place)
        if not addition.is_item:
            is_ours = found is not ABSENT and (addition.role == "server" or found == addition.value)
            return addition.place if is_ours else None
        ours = _marks(addition.value) if addition.role in ("server", "hooks") else set()
        for position, item in enumerate(found if isinstance(found, list) else ()):
            if item == addition.value or (ours and _marks(item) == ours):
                return (*addition.place, position)
            if ours and ours < _marks(item):
                with self._naming_the_file():
                    raise ValueError("one item holds both term-mcp's entry and another; part them")
        return None

    def found_at(self, place: Place) -> Any:
        """The value at a place that `find` gave."""
        return reduce(getitem, place, self.data)

    def add(self, addition: Addition) -> None:
        with self._naming_the_file():
            place, value = self.find(addition), addition.value
            if place is None:
                place, value = self._nearest(addition)
            elif self.found_at(place) == value:
                return
            self._change(place, value)

    def take_back(self, addition: Addition, original: "Document") -> None:
        """Leave at the addition's place what `original` had there."""
        with self._naming_the_file():
            place, earlier = self.find(addition), original.find(addition)
            if place is None:
                return
            if addition.is_item:
                value = original.found_at(earlier) if earlier else ABSENT
            else:
                value = original.at(place)
            if value != self.found_at(place):
                self._change(place, value)
            # The tables and lists that were made only to hold it go too.
            while (place := place[:-1]) and original.at(place) is ABSENT:
                if self.at(place) in ({}, []):
                    self._change(place, ABSENT)

    def _nearest(self, addition: Addition) -> tuple[Place, object]:
        """The first place on the way that is missing, and the value with all that it lies in."""
        keys = addition.place
        value = [addition.value] if addition.is_item else addition.value
        for depth in range(len(keys)):
            if not isinstance(self.at(keys[:depth]), dict):
                raise ValueError(f"{_named(keys[:depth])} must be a table of settings")
            if self.at(keys[: depth + 1]) in (ABSENT, None):
                inner = reversed(keys[depth + 1 :])
                return keys[: depth + 1], reduce(lambda held, key: {key: held}, inner, value)
        if not addition.is_item:
            return keys, value
        if not isinstance(items := self.at(keys), list):
            raise ValueError(f"{_named(keys)} must be a list")
        return (*keys, len(items)), addition.value

    def _change(self, place: Place, value: object) -> None:
        """The new text is read back, so that no mistake in editing can reach the user's file."""
        wanted = copy.deepcopy(self.data)
        parent = reduce(getitem, place[:-1], wanted)
        if value is ABSENT:
            del parent[place[-1]]
            text = self._format.remove(self._text, place)
        else:
            if isinstance(parent, list) and place[-1] == len(parent):
                parent.append(None)
            parent[place[-1]] = value
            text = self._format.put(self._text, place, value)
        data = self._format.load(text)
        if _without_empty_tables(data) != _without_empty_tables(wanted):
            raise ValueError(f"{_named(place)} is written in a way that cannot be edited safely")
        self._text, self.data = text, data

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, RecursionError) as error:
            cause = "it nests too deeply" if isinstance(error, RecursionError) else str(error)
            raise BadInput(
                f"Cannot use {self._path}: {cause}. Nothing was changed. Correct that file."
            ) from None


def check_syntax(path: Path, text: str | None, title: str, tolerated: tuple[str, ...]) -> None:
    """A `Document` reads more than most hosts do, so that `disconnect` can work on any of it."""
    if text is None:
        return
    found = [(0, MARK)] if text.startswith(_BYTE_ORDER_MARK) else []
    if not text.removeprefix(_BYTE_ORDER_MARK).strip():
        found.append((0, BLANK))
    if _FORMATS[path.suffix] == "jsonc":
        found += jsonc.extensions(text)
    if faults := [(offset, what) for offset, what in found if what not in tolerated]:
        offset, what = min(faults)
        line = text.count("\n", 0, offset) + 1
        fixes = {MARK: "Save it as UTF-8 without the mark", BLANK: "Delete the empty file"}
        more = f" That is the first of {len(faults)} such faults." if faults[1:] else ""
        raise BadInput(
            f"Cannot use {path}: line {line} has {what}, so {title} may load none of the file. "
            f"Nothing was changed. {fixes.get(what, 'Take that out')}.{more}"
        )


def with_additions(path: Path, text: str | None, additions: Iterable[Addition]) -> str:
    document = Document(path, text)
    for addition in additions:
        document.add(addition)
    return document.text


def _marks(value: object, key: str = "command") -> set[str]:
    """What tells one hook, plugin or row from another: its commands and ids."""
    if isinstance(value, dict) and key != "config":
        return {mark for name, item in value.items() for mark in _marks(item, name)}
    if isinstance(value, list):
        return {mark for item in value for mark in _marks(item, key)}
    if not isinstance(value, str) or key not in ("command", "bash", "id"):
        return set()
    return {"ours" if _OUR_COMMAND.search(value) else value}


def _without_empty_tables(value: object) -> object:
    """In TOML, a table that is only implied goes with the last table in it."""
    if not isinstance(value, dict):
        return value
    inner = {key: _without_empty_tables(item) for key, item in value.items()}
    return {key: item for key, item in inner.items() if item != {}}


def _named(place: Place) -> str:
    return f"`{'.'.join(map(str, place))}`" if place else "its content"
