"""What a host must be told to start the server and the hook, in that host's own format."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ledger.config.settings import PARSERS, SECRET_NAMES, Settings, check_workspace
from ledger.errors import BadInput
from ledger.text import storable
from transport.hosts.documents import with_additions
from transport.hosts.known import HOSTS, SERVER, SERVER_NAME, Addition, with_values

# Other programs set some of these names too, and stdio has no use for any of them.
NOT_CARRIED = (
    *SECRET_NAMES, "WORKSPACE_ROOT", "HOST", "PORT", "ALLOWED_ORIGINS", "RATE_LIMIT_PER_MINUTE",
    "TRUST_PROXY", "MAX_CONCURRENT_SESSIONS", "SESSION_TIMEOUT",
)  # fmt: skip

Entry = dict[str, object]


class Invocation(Struct, frozen=True):
    """How a host starts term-mcp. It holds no secret."""

    program: str
    variables: Mapping[str, str]
    options: tuple[str, ...] = ()
    # None follows the project that the host is in.
    workspace: str | None = None


def invocation_here(
    settings: Settings,
    program: str,
    env_file: str | None,
    *,
    pins_workspace: bool,
    environ: Mapping[str, str] = os.environ,
) -> Invocation:
    """With the settings that are in force now, since a host may pass on almost no environment."""
    if pins_workspace:
        check_workspace(settings)
    described = settings.described()
    given = [name for name in PARSERS if environ.get(name) and not name.startswith("DEEPSEEK_")]
    carried = ("APPROVAL_MODE", "TERM_MCP_HOME", *(n for n in given if n not in NOT_CARRIED))
    return Invocation(
        program,
        {variable: described[variable] for variable in carried},
        ("--env-file", env_file) if env_file else (),
        str(settings.workspace_root) if pins_workspace else None,
    )


def invocation_anywhere(settings: Settings, program: str) -> Invocation:
    """For other people's machines, where each has their own TERM_MCP_HOME and settings."""
    return Invocation(program, {"APPROVAL_MODE": settings.approval_mode})


def stdio_entry(name: str, invocation: Invocation) -> Entry:
    host = HOSTS[name]
    pinned = invocation.workspace and _verbatim(name, invocation.workspace, in_env=True)
    if not (workspace := pinned or host.project):
        raise BadInput(f"{host.title} is in no project, so its entry must name this machine's.")
    variables = {
        key: _verbatim(name, text, in_env=True) for key, text in invocation.variables.items()
    }
    variables = {"WORKSPACE_ROOT": workspace, **variables}
    words = [_verbatim(name, word) for word in (invocation.program, "stdio", *invocation.options)]
    if name == "opencode":
        return _completed(name, {"command": words, "environment": variables}, is_http=False)
    entry: Entry = {"command": words[0], "args": words[1:], "env": variables}
    return _completed(name, entry, is_http=False)


def http_entry(name: str, url: str) -> Entry:
    """The host reads the token from its own environment."""
    host = HOSTS[name]
    if host.token is None:
        raise BadInput(
            f"{host.entry_file} can only start a local server. Leave out --http and --url."
        )
    if not url.lower().startswith(("http://", "https://")):
        raise BadInput(f"{url[:80]!r} is not a URL. Give one like http://127.0.0.1:8000/mcp.")
    if name == "codex":
        return _completed(name, {"url": url, "bearer_token_env_var": host.token}, is_http=True)
    bearer = f"Bearer {host.token}"
    headers: Entry = {"Authorization": bearer}
    if name == "dsh":
        from transport.hosts.formats.yaml_rows import JavaScript

        # A client without a session is recorded under its User-Agent, which would be "node".
        headers = {"Authorization": JavaScript(f"`{bearer}`"), "User-Agent": "dsh"}
    return _completed(name, {host.url_field: url, "headers": headers}, is_http=True)


def entry_text(name: str, entry: Entry) -> str:
    """A settings file that holds only this entry."""
    file, addition = next(
        (file, addition)
        for file in HOSTS[name].files
        for addition in file.additions
        if addition.role == "server"
    )
    return with_additions(Path(file.names[0]), None, [filled(addition, {SERVER: entry})])


def hook_words(name: str, invocation: Invocation) -> list[str]:
    """`env` sets the variables in the same way under every shell, and under none."""
    variables = {"WORKSPACE_ROOT": ".", **invocation.variables}
    if "=" in invocation.program:
        raise BadInput(f"A hook cannot start {invocation.program}, which has a =. Rename it.")
    assignments = [f"{variable}={value}" for variable, value in variables.items()]
    return ["/usr/bin/env", *assignments, invocation.program, "hook", name, *invocation.options]


def hook_line(name: str, invocation: Invocation) -> str:
    hooks = HOSTS[name].hooks
    assert hooks
    words = [shlex.quote(word) for word in hook_words(name, invocation)]
    if hooks.project_variable:
        words[1] = f'WORKSPACE_ROOT="${hooks.project_variable}"'
    line = " ".join(words) + (" || exit 2" if hooks.fails_open else "")
    return _verbatim(name, line) if hooks.expands_variables else line


def filled(addition: Addition, values: Mapping[str, object]) -> Addition:
    return replace(addition, value=with_values(addition.value, values))


def _completed(name: str, entry: Entry, *, is_http: bool) -> Entry:
    host = HOSTS[name]
    if name == "dsh":
        transport = "streamable-http" if is_http else "stdio"
        return {"serverName": SERVER_NAME, "transport": transport, **entry}
    return {**({"type": host.types[is_http]} if host.types else {}), **entry, **host.loaded}


def _verbatim(name: str, text: str, *, in_env: bool = False) -> str:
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
