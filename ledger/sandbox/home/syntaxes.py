"""The tools' settings files as nested tables, and back. A file that is faulty raises ValueError."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from ledger.config.known_tools import Syntax

Table = dict[str, Any]
_QUOTED = r""""(?:[^"\\]|\\.)*"|'[^']*'"""


def _read_ini(text: str) -> Table:
    import configparser

    parser = configparser.RawConfigParser()
    try:
        parser.read_file(text.splitlines())
    except configparser.Error as error:
        raise ValueError from error
    sections = {name: parser.items(name) for name in parser.sections()}
    return {name: {k.removeprefix("--"): v for k, v in items} for name, items in sections.items()}


def _write_ini(table: Table) -> Iterator[str]:
    for section, keys in table.items():
        yield f"[{section}]"
        yield from (f"{key} = {value}".replace("\n", "\n    ") for key, value in keys.items())


def _read_toml(text: str) -> Table:
    from msgspec import DecodeError, toml

    try:
        return toml.decode(text, type=dict)
    except DecodeError as error:
        raise ValueError from error


def _write_toml(table: Table) -> Iterator[str]:
    return (f"{_toml_value(key)} = {_toml_value(value)}" for key, value in table.items())


def _toml_value(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(_write_toml(value))}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml_value, value))}]"
    return json.dumps(value, ensure_ascii=False, default=str)


def _read_yaml(text: str) -> Table:
    from msgspec import DecodeError, yaml

    try:
        table: Table | None = yaml.decode(text, type=dict[str, Any] | None)
    except DecodeError as error:
        raise ValueError from error
    return table or {}


def _write_yaml(table: Table) -> Iterator[str]:
    from msgspec import yaml

    yield yaml.encode(table).decode()


def _read_xml(text: str) -> Table:
    from xml.etree import ElementTree

    def content(element: ElementTree.Element) -> Any:
        table: Table = {}
        for child in element:
            table.setdefault(child.tag.rpartition("}")[2], []).append(content(child))
        return table or (element.text or "").strip()

    try:
        return content(ElementTree.fromstring(text.lstrip())) or {}
    except ElementTree.ParseError as error:
        raise ValueError from error


def _write_xml(content: Any, tag: str = "settings") -> Iterator[str]:
    from html import escape

    for item in content if isinstance(content, list) else [content]:
        if isinstance(item, dict):
            yield f"<{tag}>"
            yield from (line for name, inner in item.items() for line in _write_xml(inner, name))
            yield f"</{tag}>"
        else:
            yield f"<{tag}>{escape(str(item))}</{tag}>"


def _pairs(line: str, text: str, unquote: Callable[[str], str] = str) -> Table:
    """The last of a repeated key wins, but those that end in `[]` make a list."""
    table: Table = {}
    for match in filter(None, map(re.compile(line).match, map(str.strip, text.splitlines()))):
        key, value = (unquote(part.strip()) for part in match.groups("true"))
        table[key] = [*table.get(key, []), value] if key.endswith("[]") else value
    return table


def _unquoted(text: str) -> str:
    if not re.fullmatch(_QUOTED, text):
        return text
    with suppress(ValueError):
        return str(json.loads(text))
    return text[1:-1]


def _read_npmrc(text: str) -> Table:
    # What follows a section's header is not a setting of npm's.
    text = re.split(r"(?m)^\s*\[", text)[0]
    return _pairs(rf"([^;#=]+)(?:=(\s*(?:{_QUOTED})|[^;#]*))?", text, _unquoted)


def _write_npmrc(table: Table) -> Iterator[str]:
    for key, value in table.items():
        for item in value if isinstance(value, list) else [value]:
            yield f"{key}={json.dumps(item) if re.search(r'[;#]|[^ -~]', item) else item}"


def _read_yarnrc(text: str) -> Table:
    return _pairs(rf"({_QUOTED}|[^#\s]\S*?):?\s+({_QUOTED}|\S+)", text, _unquoted)


def _write_yarnrc(table: Table) -> Iterator[str]:
    for key, value in table.items():
        yield f"{json.dumps(key)} {value if value in ('true', 'false') else json.dumps(value)}"


def _read_properties(text: str) -> Table:
    return _pairs(r"([^#!=:\s]+)\s*[=:\s](.+)", re.sub(r"\\\r?\n\s*", "", text))


def _read_env(text: str) -> Table:
    return _pairs(r"(\w+)=(.+)", text)


def _write_pairs(table: Table) -> Iterator[str]:
    return (f"{key}={value}" for key, value in table.items())


_SYNTAXES: dict[Syntax, tuple[Callable[[str], Table], Callable[[Table], Iterator[str]]]] = {
    "ini": (_read_ini, _write_ini),
    "toml": (_read_toml, _write_toml),
    "yaml": (_read_yaml, _write_yaml),
    "xml": (_read_xml, _write_xml),
    "npmrc": (_read_npmrc, _write_npmrc),
    "yarnrc": (_read_yarnrc, _write_yarnrc),
    "properties": (_read_properties, _write_pairs),
    "env": (_read_env, _write_pairs),
}


def read_table(data: bytes, syntax: Syntax) -> Table:
    # Only a comment is likely to hold a byte of another encoding, and comments are dropped.
    table = _SYNTAXES[syntax][0](data.decode("utf-8-sig", errors="replace"))
    if b"\0" in data or not isinstance(table, dict):
        raise ValueError
    return table


def write_table(table: Table, syntax: Syntax) -> bytes:
    return "".join(f"{line}\n" for line in _SYNTAXES[syntax][1](table)).encode(errors="replace")
