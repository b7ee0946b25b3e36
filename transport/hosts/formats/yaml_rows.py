"""A YAML file that is one list of rows, as DeepSeek Harness's patches are. Only rows change."""

import json
import re
import textwrap
from typing import Any

import yaml

from transport.hosts.formats import Place

EMPTY = ""
_JAVASCRIPT_TAG = "tag:yaml.org,2002:js"


class JavaScript(str):
    """An expression that DeepSeek Harness evaluates when it loads its configuration."""


def load(text: str) -> Any:
    try:
        document = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise ValueError(
            " ".join(str(error).replace('in "<unicode string>",', "").split())
        ) from error
    return [] if document is None else _plain(document, {})


def put(text: str, place: Place, value: object) -> str:
    (position,) = place
    assert isinstance(position, int)
    rows = yaml.compose(text, yaml.SafeLoader)
    if rows is not None and rows.flow_style:
        if rows.value:
            raise ValueError("its list is written in brackets; write each row after a `- `")
        text, rows = text[: rows.start_mark.index] + text[rows.end_mark.index :].lstrip("\n"), None
    row = "\n".join(_lines(value))
    row = "- " + textwrap.indent(row, "  ")[2:] + "\n"
    if rows is None:
        start = end = len(text)
    else:
        row = textwrap.indent(row, " " * rows.start_mark.column)
        start, end = _span(text, rows.value[min(position, len(rows.value) - 1)])
        start = start if position < len(rows.value) else end
    line_break = "\n" if text[:start] and not text[:start].endswith("\n") else ""
    return text[:start] + line_break + row + text[end:]


def remove(text: str, place: Place) -> str:
    rows = yaml.compose(text, yaml.SafeLoader).value
    start, end = _span(text, rows[place[0]])
    # The host refuses a file that holds no list.
    return text[:start] + ("" if len(rows) > 1 else "[]\n") + text[end:]


def _plain(node: Any, known: dict[int, Any]) -> Any:
    """Builds no object for a tag. An alias shares its anchor's value, so nothing multiplies."""
    if id(node) not in known:
        if isinstance(node, yaml.SequenceNode):
            known[id(node)] = [_plain(item, known) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            known[id(node)] = {str(key.value): _plain(item, known) for key, item in node.value}
        elif node.tag == _JAVASCRIPT_TAG:
            known[id(node)] = JavaScript(node.value)
        elif node.tag.endswith((":bool", ":int")) and re.fullmatch(
            r"true|false|0|[1-9]\d*", node.value
        ):
            known[id(node)] = json.loads(node.value)
        else:
            known[id(node)] = node.value
    return known[id(node)]


def _span(text: str, row: Any) -> tuple[int, int]:
    """A row's whole lines. The parser's own end of a block lies past the comments that follow."""
    dashes = re.finditer(r"^ *-(?=\s)", text[: row.start_mark.index + 1], re.MULTILINE)
    start, last = max(dash.start() for dash in dashes), row
    while isinstance(last, yaml.CollectionNode) and not last.flow_style:
        last = last.value[-1][1] if isinstance(last, yaml.MappingNode) else last.value[-1]
    # An alias carries the position of its anchor.
    end = last.end_mark.index if last.start_mark.index > start else row.end_mark.index
    line_end = text.find("\n", len(text[:end].rstrip(" ")) - 1)
    return start, line_end + 1 or len(text)


def _lines(value: object) -> list[str]:
    assert isinstance(value, dict)
    lines = []
    for key, item in value.items():
        if isinstance(item, dict) and item:
            lines += [f"{key}:", *(f"  {line}" for line in _lines(item))]
        elif isinstance(item, list) and item and all(isinstance(each, dict) for each in item):
            lines.append(f"{key}:")
            for first, *rest in map(_lines, item):
                lines += [f"  - {first}", *(f"    {line}" for line in rest)]
        else:
            # YAML reads JSON's strings and lists, but not its surrogate pairs or a bare DEL.
            shown = json.dumps(item, ensure_ascii=False)
            shown = "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in shown)
            lines.append(f"{key}: {'!!js ' * isinstance(item, JavaScript)}{shown}")
    return lines
