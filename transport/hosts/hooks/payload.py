"""Reads a hook's payload, from any host, into what the tool is about to do. Pure."""

import json
import re
from typing import Any, Literal

from blake3 import blake3
from msgspec import Struct

from ledger.errors import Refusal
from transport.hosts.hooks.client import MAX_PAYLOAD_BYTES
from transport.hosts.known import Hooks, ToolKind

MAX_PATHS = 2000
_EVENTS_AFTER = ("posttooluse", "posttoolusefailure", "aftertool")
_EVENTS_BEFORE = ("", "pretooluse", "beforetool")
_PATH_KEYS = ("file_path", "filePath", "notebook_path", "path", "paths", "dir_path", "target_file")
_FILTER_KEYS = ("glob", "include", "include_pattern")
_PATCH_KEYS = ("command", "patchText", "patch", "input")
_PATCHED_PATH = re.compile(
    r"^[^\S\n]*\*\*\* (?:(?:Add|Update|Delete) File|Move to):(.*)", re.MULTILINE
)
# Signs that a tool which we do not know changes files: in its name, or among its arguments' names.
_WRITING_NAME = re.compile(
    r"(?i)(?!.*(?:todo|agent))(?:.*(?:write|edit|patch|replace)|(?=.*file).*(?:create|delete|move))"
)
_CONTENT_KEY = re.compile(r"(?i)content|^new|text$|edit|patch|diff|^dest|^data$")
# Signs that it runs a program. Skills and subagents take a `command` that is only a name.
_PROGRAM_KEYS = ("command", "cmd", "code")
_DELEGATING_NAME = re.compile(r"(?i)skill|slash|task|agent")
_LISTING_NAME = re.compile(r"(?i)glob|list|^ls$")


class ToolUse(Struct, frozen=True, kw_only=True):
    is_done: bool
    tool: str
    # None for a tool that touches no file. An edit by patch is an edit.
    kind: Literal["shell", "read", "search", "edit"] | None
    # As the model wrote them.
    paths: tuple[str, ...] = ()
    # The tool changes text in a file that it expects to be there.
    needs_file: bool = False
    # The text of a file that the tool writes whole.
    whole_text: str = ""
    cwd: str = ""
    session: str = ""
    # The same before and after one call of an edit.
    call: str = ""


def read_payload(hooks: Hooks, payload: bytes) -> ToolUse | None:
    """None if it is not about a tool of this host. Refuses what may write and is not understood."""
    if len(payload) > MAX_PAYLOAD_BYTES:
        raise _unknown(f"it is over {MAX_PAYLOAD_BYTES >> 20} MiB")
    fields = _parsed(payload)
    if not isinstance(fields, dict):
        raise _unknown("it is not a JSON object")
    event = _text(fields, "hook_event_name").lower()
    tool = _text(fields, "tool_name", "toolName")
    if hooks.foreign_key in fields or (not tool and event not in _EVENTS_BEFORE):
        return None
    if not tool:
        raise _unknown("it names no tool")
    # Copilot names no event.
    is_done = event in _EVENTS_AFTER or (
        not event and ("toolResult" in fields or "error" in fields)
    )
    given = fields.get("tool_input", fields.get("toolArgs"))
    if isinstance(given, str) and isinstance(inner := _parsed(given), dict):
        given = inner
    arguments = given if isinstance(given, dict) else {"input": given}
    kind = _kind(hooks, tool, arguments)
    patch = "\n".join(_text(arguments, key) for key in _PATCH_KEYS) if kind == "patch" else ""
    paths = _patched_paths(patch) if kind == "patch" else _texts(arguments, *_PATH_KEYS)
    if kind == "search":
        paths = _searched_paths(hooks.search_keys.get(tool, "path"), arguments)
    if kind in ("edit", "patch", "read") and not paths:
        raise _unknown(f"it names no file for {tool[:80]}")
    if len(paths) > MAX_PATHS:
        raise _unknown(f"it names over {MAX_PATHS:,} files")
    return ToolUse(
        is_done=is_done,
        tool=tool,
        kind="edit" if kind == "patch" else kind,
        paths=paths,
        needs_file=bool(arguments.get("old_string")),
        whole_text=patch if "*** Add File:" in patch else _text(arguments, "content", "file_text"),
        cwd=_text(fields, "cwd"),
        session=_text(fields, "session_id", "sessionId", "conversation_id"),
        call=_call(fields, arguments) if kind in ("edit", "patch") else "",
    )


def _call(fields: dict[str, Any], arguments: dict[str, Any]) -> str:
    """Where a host gives its calls no id, their arguments tell them apart."""
    text = json.dumps(_text(fields, "tool_use_id") or arguments, sort_keys=True)
    return blake3(text.encode()).hexdigest(16)


def _searched_paths(key: str, arguments: dict[str, Any]) -> tuple[str, ...]:
    """A host ignores an argument that it does not know, and then searches the whole project."""
    named = () if key in _FILTER_KEYS else _texts(arguments, key)
    # Given to git or to a glob, such a filter can lead anywhere.
    leaves = any(".." in text or text[0] == "/" for text in _texts(arguments, *_FILTER_KEYS))
    paths = (*(named or (".",)), *_texts(arguments, *_PATH_KEYS), *(("/",) if leaves else ()))
    return tuple(dict.fromkeys(paths))


def _kind(hooks: Hooks, tool: str, arguments: dict[str, Any]) -> ToolKind | None:
    for kind, names in hooks.tools.items():
        if tool in names.split():
            # This one both shows files and edits them. Any other would ignore the `command`.
            only_shows = tool == "str_replace_editor" and arguments.get("command") == "view"
            return "read" if only_shows else kind
    if re.match(hooks.mcp_tool, tool):
        return None
    has_path = bool(_texts(arguments, *_PATH_KEYS))
    writes = _WRITING_NAME.match(tool) or (has_path and any(map(_CONTENT_KEY.search, arguments)))
    if writes or (_texts(arguments, *_PROGRAM_KEYS) and not _DELEGATING_NAME.search(tool)):
        raise _unknown(f"the tool {tool[:80]} is new to it")
    return "read" if has_path and not _LISTING_NAME.search(tool) else None


def _texts(arguments: dict[str, Any], *keys: str) -> tuple[str, ...]:
    """Every text under those keys, alone or in a list."""
    values = (arguments.get(key) for key in keys)
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return tuple(item for item in items if isinstance(item, str) and item)


def _patched_paths(patch: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, map(str.strip, _PATCHED_PATH.findall(patch)))))


def _parsed(text: bytes | str) -> object:
    # Unlike msgspec, json reads the half of a surrogate pair that JavaScript may write.
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _text(fields: dict[str, Any], *keys: str) -> str:
    return next((value for key in keys if isinstance(value := fields.get(key), str)), "")


def _unknown(why: str) -> Refusal:
    return Refusal(
        "unknown_payload",
        f"term-mcp cannot tell what this call would touch, since {why}. Use terminal_run. If the "
        "host has changed, the user can upgrade term-mcp, or run `term-mcp disconnect`.",
    )
