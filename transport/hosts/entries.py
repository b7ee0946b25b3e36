"""The entry that connects each host to term-mcp, in that host's own format."""

import json
import os
from collections.abc import Mapping

from msgspec import Struct

from ledger.config.settings import Settings, check_workspace
from ledger.errors import BadInput
from ledger.text import storable

SERVER_NAME = "term"
TOKEN_VARIABLE = "AUTH_TOKEN"

# A host may start the server from any folder and with almost no environment.
_ALWAYS_CARRIED = ("WORKSPACE_ROOT", "APPROVAL_MODE", "TERM_MCP_HOME")
_CARRIED_IF_SET = (
    "ALLOW_NETWORK", "POLICY_FILE", "SANDBOX", "APPROVAL_CHANNELS", "APPROVAL_TIMEOUT",
    "COMMAND_TIMEOUT", "MAX_COMMAND_TIMEOUT", "MAX_OUTPUT_BYTES", "MAX_COMMAND_LENGTH",
    "MAX_REQUEST_BYTES", "MAX_PROCESSES", "AUDIT_LOG", "LOG_LEVEL", "MAX_MEMORY_BYTES",
    "MAX_TASKS", "MAX_SCRATCH_BYTES",
    "SAVE_FILES", "MAX_SAVED_FILE_BYTES", "MAX_SAVED_BYTES", "KEEP_SAVED", "KEEP_OUTPUT",
)  # fmt: skip

# A variable that nobody sets, whose default is the dollar sign itself.
_DOLLAR = "${TERM_MCP_DOLLAR_SIGN:-$}"

Entry = dict[str, object]


class Host(Struct, frozen=True):
    file: str
    # How its configuration names the token's variable. None where it takes no HTTP entry.
    token: str | None
    section: str = "mcpServers"
    url_field: str = "url"
    names_transport: bool = False
    # The host reads this in any string of an entry as the start of a variable.
    variable_mark: str | None = None
    # What the host turns into a plain `$`: in the command and its arguments, and in `env`.
    dollar: str | None = None
    dollar_in_env: str | None = None


HOSTS = {
    "dsh": Host("~/.dsh/cordis.patch.yml", f"${{process.env.{TOKEN_VARIABLE}}}"),
    "claude-code": Host(
        ".mcp.json in the project",
        f"${{{TOKEN_VARIABLE}}}",
        names_transport=True,
        variable_mark="${",
        dollar=_DOLLAR,
    ),
    "claude-desktop": Host("claude_desktop_config.json", None),
    "codex": Host("~/.codex/config.toml", TOKEN_VARIABLE),
    "cursor": Host(
        ".cursor/mcp.json in the project", f"${{env:{TOKEN_VARIABLE}}}", variable_mark="${"
    ),
    "vscode": Host(
        ".vscode/mcp.json in the project",
        f"${{env:{TOKEN_VARIABLE}}}",
        section="servers",
        names_transport=True,
        variable_mark="${",
    ),
    "gemini": Host(
        "~/.gemini/settings.json",
        f"${{{TOKEN_VARIABLE}}}",
        url_field="httpUrl",
        variable_mark="$",
        dollar=_DOLLAR,
        # It expands `env` a second time, and there a backslash protects the sign.
        dollar_in_env=f"\\{_DOLLAR}",
    ),
}


def host_name(typed: str) -> str:
    name = "-".join(typed.lower().replace("_", " ").split())
    if name not in HOSTS:
        raise BadInput(f"{typed[:80]!r} is not a host that we know. Use {', '.join(HOSTS)}.")
    return name


def stdio_entry(
    name: str,
    settings: Settings,
    program: str,
    env_file: str | None,
    environ: Mapping[str, str] = os.environ,
) -> str:
    """Starts `program` with the settings that are in force now. It holds no secret."""
    check_workspace(settings)
    described = settings.described()
    carried = (*_ALWAYS_CARRIED, *filter(environ.get, _CARRIED_IF_SET))
    variables = {variable: described[variable] for variable in carried}
    arguments = ["stdio", *(["--env-file", env_file] if env_file else [])]
    entry: Entry = {
        "command": verbatim(name, program),
        "args": [verbatim(name, argument) for argument in arguments],
        "env": {key: verbatim(name, value, in_env=True) for key, value in variables.items()},
    }
    return _render(name, "stdio", entry)


def verbatim(name: str, text: str, *, in_env: bool = False) -> str:
    """`text` as an entry must hold it, for the host to pass it on unchanged."""
    host = HOSTS[name]
    if storable(text) != text:
        raise BadInput(f"{text} is not UTF-8, so no host's file can hold it. Rename it.")
    if host.variable_mark is None or host.variable_mark not in text:
        return text
    dollar = (in_env and host.dollar_in_env) or host.dollar
    if dollar is None:
        raise BadInput(
            f"{name} would read the {host.variable_mark} in {text} as a variable, and so use "
            "another path. Rename it."
        )
    return text.replace(host.variable_mark, dollar + host.variable_mark[1:])


def http_entry(name: str, url: str) -> str:
    """The host reads the token from its own environment."""
    host = HOSTS[name]
    if host.token is None:
        raise BadInput(f"{host.file} can only start a local server. Leave out --http and --url.")
    if not url.lower().startswith(("http://", "https://")):
        raise BadInput(f"{url[:80]!r} is not a URL. Give one like http://127.0.0.1:8000/mcp.")
    if name == "codex":
        return _render(name, "http", {"url": url, "bearer_token_env_var": host.token})
    bearer = f"Bearer {host.token}"
    headers: Entry = {"Authorization": bearer}
    if name == "dsh":
        # A client without a session is recorded under its User-Agent, which would be "node".
        headers = {"Authorization": _JavaScript(f"`{bearer}`"), "User-Agent": "dsh"}
    return _render(name, "http", {host.url_field: url, "headers": headers})


class _JavaScript(str):
    """An expression that DeepSeek Harness evaluates when it loads its configuration."""


def _render(name: str, transport: str, entry: Entry) -> str:
    host = HOSTS[name]
    if name == "dsh":
        kind = "streamable-http" if transport == "http" else transport
        config = {"serverName": SERVER_NAME, "transport": kind, **entry}
        row = {"name": "@deepseek-ai/dsh-mcp-client", "config": config}
        return "\n".join(["- insert:", f"    - id: mcp-{SERVER_NAME}", *_yaml(row, " " * 6)])
    if name == "codex":
        return "\n".join(_toml(f"mcp_servers.{SERVER_NAME}", entry))
    named = {"type": transport} if host.names_transport else {}
    return json.dumps({host.section: {SERVER_NAME: named | entry}}, indent=2, ensure_ascii=False)


def _yaml(fields: Mapping[str, object], indent: str) -> list[str]:
    lines = []
    for key, value in fields.items():
        if isinstance(value, dict):
            lines += [f"{indent}{key}:", *_yaml(value, indent + "  ")]
        else:
            tag = "!!js " if isinstance(value, _JavaScript) else ""
            lines.append(f"{indent}{key}: {tag}{_literal(value)}")
    return lines


def _toml(table: str, fields: Mapping[str, object]) -> list[str]:
    """A nested table must be the last of the fields."""
    lines = [f"[{table}]"]
    for key, value in fields.items():
        if isinstance(value, dict):
            lines += ["", *_toml(f"{table}.{key}", value)]
        else:
            lines.append(f"{key} = {_literal(value)}")
    return lines


def _literal(value: object) -> str:
    """YAML and TOML read JSON's strings and lists, but not its surrogate pairs or a bare DEL."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in text)
