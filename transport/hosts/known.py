"""All that is particular to each host, as data: its files, its server entry, its hooks and tools.

A value below may hold SERVER, HOOK or PLUGIN, which `connect` replaces with the server's entry, the
hook's command line and the path of the host's plugin.
"""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from msgspec import Struct

from ledger.errors import BadInput

SERVER_NAME = "term"
TOKEN_VARIABLE = "AUTH_TOKEN"
SERVER, HOOK, PLUGIN, REASON = "<server>", "<hook>", "<plugin>", "<reason>"
# Longer than the hook's own deadline, because some hosts run a tool whose hook timed out.
HOOK_TIMEOUT_S = 120
# A host may skip a file for one wrong value. `claude doctor` would tell, but it writes files.
HOW_TO_CONFIRM = (
    "Only a call of the hook shows that it accepts its settings: after a restart, have it edit a "
    "file, then run `term-mcp doctor`."
)

Role = Literal["server", "hooks", "shell", "permission"]
ToolKind = Literal["shell", "read", "search", "edit", "patch"]

# What we can read in a settings file, and not every host can. The words are those of a message.
COMMENT, COMMA, MARK, BLANK = "a comment", "a trailing comma", "a byte order mark", "no content"
_LENIENT = (COMMENT, COMMA, MARK, BLANK)


class Addition(Struct, frozen=True):
    """A value that a host's settings must have at `place`, or as an item of the list there."""

    role: Role
    place: tuple[str, ...]
    value: object
    is_item: bool = False


class HostSettings(Struct, frozen=True):
    # From the host's folder. Of several, the first that exists is used, or else the last.
    names: tuple[str, ...]
    additions: tuple[Addition, ...] = ()
    # What a new file starts with.
    start: str | None = None
    # Set where the whole file is ours, and is this script from `plugins`.
    plugin: str | None = None
    # A place and a value with which the host runs none of the user's hooks.
    hooks_off: tuple[tuple[str, ...], object] | None = None
    # What the real host still loads the file with. Where that is not known, it is left out.
    tolerates: tuple[str, ...] = ()


class Hooks(Struct, frozen=True, kw_only=True):
    # The names of the tools of each kind, with spaces between them.
    tools: Mapping[ToolKind, str]
    # By search tool, the argument that says where it looks, if that is not `path`.
    search_keys: Mapping[str, str] = {}
    # Matches the name of a tool that comes from an MCP server.
    mcp_tool: str = "mcp__"
    # The answer that stops a tool, and the one that leaves the choice to the host.
    denial: object
    no_opinion: object = None
    # Where no setting can allow our own tools: their prefix, and the answer that does.
    own_tools: tuple[str, object] | None = None
    # Names the project's folder where the payload's `cwd` can move away from it.
    project_variable: str | None = None
    # It has no switch that stops a tool whose hook crashed, but it stops one on exit code 2.
    fails_open: bool = False
    # It expands variables in the hook's command line as it does in a server's.
    expands_variables: bool = False
    # Only a payload of another host, which has loaded this one's hooks, has this key.
    foreign_key: str | None = None


class Host(Struct, frozen=True, kw_only=True):
    title: str
    # Its own folder, and the variable that moves it, with the path from there.
    folder: str
    moved_by: tuple[str, str] | None = None
    files: tuple[HostSettings, ...]
    # Matches, from its folder, the files in which it tells its agent to keep work in progress.
    scratch: str | None = None
    # Matches the end of a path that holds its credentials, other than directly in its folder.
    credentials: str | None = None
    # By absolute path.
    managed: tuple[HostSettings, ...] = ()
    hooks: Hooks | None = None
    # What only the person can do after `connect`, and an administrator should know.
    advice: str = ""
    managed_advice: str = ""
    # Where the entry that `config` prints belongs.
    entry_file: str
    # The `type` of a stdio entry and of an HTTP one.
    types: tuple[str, str] | None = None
    # Keys without which the tools are hidden or refused, and those that skip the host's prompt.
    loaded: Mapping[str, object] = {}
    allowed: Mapping[str, object] = {}
    # WORKSPACE_ROOT for the project that the host is in. None where it has no project.
    project: str | None = "."
    # How its configuration names the token's variable. None where it takes no HTTP entry.
    token: str | None = f"${{{TOKEN_VARIABLE}}}"
    url_field: str = "url"
    # The host reads this in any string of an entry as the start of a variable.
    variable_mark: str | None = None
    # What the host turns into a plain `$`: in the command and its arguments, and in `env`.
    dollar: str | None = None
    dollar_in_env: str | None = None
    # Its name as an MCP client, and the variable in which it gives a server its session's id.
    session_variable: tuple[str, str] | None = None
    names_session_in_calls: bool = False

    def own_folder(self, environ: Mapping[str, str]) -> Path:
        if self.moved_by and (moved := environ.get(self.moved_by[0])):
            return Path(os.path.expanduser(moved), self.moved_by[1]).absolute()
        return Path(environ.get("HOME") or Path.home(), self.folder)

    def paths_of(self, file: HostSettings, environ: Mapping[str, str]) -> list[Path]:
        folder = self.own_folder(environ)
        # A name that starts with ../ lies in the home folder, or in the host's if that was moved.
        beside = folder if self.moved_by and environ.get(self.moved_by[0]) else folder.parent
        return [beside / n[3:] if n.startswith("../") else folder / n for n in file.names]

    def path_of(self, file: HostSettings, environ: Mapping[str, str]) -> Path:
        paths = self.paths_of(file, environ)
        return next(filter(os.path.lexists, paths), paths[-1])


def _server(section: str) -> Addition:
    return Addition("server", (section, SERVER_NAME), SERVER)


def _hooks(before: str, after: str, item: object, before_item: object = None) -> list[Addition]:
    return [
        Addition("hooks", ("hooks", before), before_item or item, is_item=True),
        *(Addition("hooks", ("hooks", event), item, is_item=True) for event in after.split()),
    ]


def _group(matcher: str, **handler: object) -> dict[str, object]:
    command = {"type": "command", "command": HOOK, "timeout": HOOK_TIMEOUT_S}
    return {"matcher": matcher, "hooks": [command | handler]}


def _for_system(on_linux: str, on_macos: str) -> str:
    return on_macos if sys.platform == "darwin" else on_linux


# A variable that nobody sets, whose default is the dollar sign itself.
_DOLLAR = "${TERM_MCP_DOLLAR_SIGN:-$}"
_APPLICATIONS = _for_system(".config", "Library/Application Support")
_EDITOR_TOKEN = f"${{env:{TOKEN_VARIABLE}}}"
_PERMISSION_DENIED = {"permissionDecision": "deny", "permissionDecisionReason": REASON}
_TOOL_USE_DENIED = {"hookSpecificOutput": {"hookEventName": "PreToolUse", **_PERMISSION_DENIED}}


_CLAUDE_SYSTEM = _for_system("/etc/claude-code", "/Library/Application Support/ClaudeCode")
_CLAUDE_SETTINGS = (
    Addition("permission", ("permissions", "allow"), f"mcp__{SERVER_NAME}", is_item=True),
    Addition("shell", ("permissions", "deny"), "Bash", is_item=True),
    *_hooks(
        "PreToolUse",
        "PostToolUse PostToolUseFailure",
        _group("^(?!mcp__).*(Write|Edit)"),
        _group("^(?!mcp__)", onFailure="block"),
    ),
)
_CLAUDE_CODE = Host(
    title="Claude Code",
    folder=".claude",
    moved_by=("CLAUDE_CONFIG_DIR", ""),
    credentials=r"/\.claude\.json\.[^/]+",
    files=(
        HostSettings(("../.claude.json",), (_server("mcpServers"),), tolerates=(MARK,)),
        HostSettings(
            ("settings.json",),
            _CLAUDE_SETTINGS,
            hooks_off=(("disableAllHooks",), True),
            tolerates=(MARK, BLANK),
        ),
    ),
    managed=(
        HostSettings(
            (f"{_CLAUDE_SYSTEM}/managed-mcp.json",), (_server("mcpServers"),), tolerates=(MARK,)
        ),
        HostSettings(
            (f"{_CLAUDE_SYSTEM}/managed-settings.json",), _CLAUDE_SETTINGS, tolerates=(MARK, BLANK)
        ),
    ),
    advice="One value of the wrong type makes it skip all of settings.json, which leaves its shell "
    "on. `claude doctor` names such values.",
    managed_advice="managed-mcp.json shuts out every other server, so add those that you use.",
    hooks=Hooks(
        tools={
            "shell": "Bash Monitor PowerShell",
            "read": "Read NotebookRead",
            "search": "Grep",
            "edit": "Write Edit MultiEdit NotebookEdit",
        },
        denial=_TOOL_USE_DENIED,
        project_variable="CLAUDE_PROJECT_DIR",
        foreign_key="cursor_version",
    ),
    entry_file=".mcp.json in the project",
    types=("stdio", "http"),
    loaded={"alwaysLoad": True},
    variable_mark="${",
    dollar=_DOLLAR,
    session_variable=("claude-code", "CLAUDE_CODE_SESSION_ID"),
)

_CODEX_SHELL = Addition("shell", ("features", "shell_tool"), False)
_CODEX_HOOKS = _hooks(
    "PreToolUse",
    "PostToolUse",
    _group("^apply_patch$"),
    # Its patterns have no look-ahead. Only an MCP server's tool has two underscores in a row.
    _group("^(_?[^_])+$", onFailure="block"),
)
_CODEX = Host(
    title="Codex",
    folder=".codex",
    moved_by=("CODEX_HOME", ""),
    files=(
        HostSettings(
            ("config.toml",),
            (_server("mcp_servers"), _CODEX_SHELL),
            hooks_off=(("features", "hooks"), False),
            tolerates=(MARK, BLANK),
        ),
        HostSettings(("hooks.json",), tuple(_CODEX_HOOKS)),
    ),
    managed=(
        HostSettings(
            ("/etc/codex/managed_config.toml",), (_server("mcp_servers"),), tolerates=(MARK, BLANK)
        ),
        HostSettings(
            ("/etc/codex/requirements.toml",),
            (_CODEX_SHELL, Addition("hooks", ("features", "hooks"), True), *_CODEX_HOOKS),
            tolerates=(MARK, BLANK),
        ),
    ),
    advice="In Codex, type /hooks and trust the two of term-mcp. Until then it skips them in "
    "silence, and its edits are neither guarded nor recorded.",
    hooks=Hooks(
        tools={"shell": "Bash", "read": "view_image", "patch": "apply_patch"},
        denial=_TOOL_USE_DENIED,
    ),
    entry_file="~/.codex/config.toml",
    loaded={
        # `codex exec` cancels every call that Codex itself would ask about.
        "default_tools_approval_mode": "approve",
        "omit_tools_from": ["deferred"],
        # The approval channel `tool` rests on the host's prompt before this one.
        "tools": {"terminal_approve": {"approval_mode": "prompt"}},
    },
    token=TOKEN_VARIABLE,
    names_session_in_calls=True,
)

_GEMINI_SYSTEM = _for_system("/etc/gemini-cli", "/Library/Application Support/GeminiCli")
_GEMINI_SETTINGS = (
    _server("mcpServers"),
    Addition("shell", ("tools", "exclude"), "run_shell_command", is_item=True),
    *_hooks(
        "BeforeTool",
        "AfterTool",
        _group("^(write_file|replace)$", name="term-mcp", timeout=HOOK_TIMEOUT_S * 1000),
        _group("^(?!mcp_)", name="term-mcp", timeout=HOOK_TIMEOUT_S * 1000),
    ),
)
_GEMINI = Host(
    title="Gemini CLI",
    folder=".gemini",
    moved_by=("GEMINI_CLI_HOME", ".gemini"),
    # It runs the programs in tmp/bin.
    scratch="tmp/(?!bin/)[^/]+/.+",
    files=(
        HostSettings(
            ("settings.json",),
            _GEMINI_SETTINGS,
            hooks_off=(("hooksConfig", "enabled"), False),
            tolerates=(COMMENT,),
        ),
    ),
    managed=(
        HostSettings(
            (f"{_GEMINI_SYSTEM}/settings.json",),
            (*_GEMINI_SETTINGS, Addition("hooks", ("hooksConfig", "enabled"), True)),
            tolerates=(COMMENT,),
        ),
    ),
    advice="Gemini CLI starts a server only in a folder that you have told it to trust.",
    managed_advice="A user can still switch the hook off by its name, in hooksConfig.disabled.",
    hooks=Hooks(
        tools={
            "shell": "run_shell_command",
            "read": "read_file",
            "search": "grep_search search_file_content read_many_files",
            "edit": "write_file replace",
        },
        search_keys={
            "grep_search": "dir_path",
            "search_file_content": "dir_path",
            "read_many_files": "include",
        },
        mcp_tool="mcp_",
        denial={"decision": "deny", "reason": REASON},
        fails_open=True,
        expands_variables=True,
    ),
    entry_file="~/.gemini/settings.json",
    allowed={"trust": True},
    url_field="httpUrl",
    variable_mark="$",
    dollar=_DOLLAR,
    # It expands `env` a second time, and there a backslash protects the sign.
    dollar_in_env=f"\\{_DOLLAR}",
)

_DSH_CLIENT = {"id": f"mcp-{SERVER_NAME}", "name": "@deepseek-ai/dsh-mcp-client", "config": SERVER}
_DSH_ROWS = (
    Addition("server", (), {"insert": [_DSH_CLIENT]}, is_item=True),
    Addition("hooks", (), {"insert": [{"id": "term-mcp-hooks", "name": PLUGIN}]}, is_item=True),
    Addition("shell", (), {"id": "tool-bash", "disabled": True}, is_item=True),
)
_DSH = Host(
    title="DeepSeek Harness",
    folder=".dsh",
    moved_by=("DSH_HOME", ""),
    files=(
        HostSettings(("term-mcp.mjs",), plugin="dsh.mjs"),
        HostSettings(("cordis.patch.yml",), _DSH_ROWS, tolerates=(MARK,)),
    ),
    advice="Start it in the project's folder: commands run there, whatever a session's folder is.",
    hooks=Hooks(
        tools={
            # Its makers say to trust the last four, which run JavaScript, no more than a shell.
            "shell": "bash pwsh workflow run_code cordis_define cordis_run",
            "read": "read read_image",
            "search": "grep",
            "edit": "write edit str_replace_editor",
        },
        denial=_PERMISSION_DENIED,
    ),
    entry_file="~/.dsh/cordis.patch.yml",
    token=f"${{process.env.{TOKEN_VARIABLE}}}",
)

_OPENCODE_SYSTEM = _for_system("/etc/opencode", "/Library/Application Support/opencode")
_OPENCODE_SETTINGS = (
    _server("mcp"),
    Addition("hooks", ("plugin",), PLUGIN, is_item=True),
    Addition("permission", ("permission", f"{SERVER_NAME}_terminal_*"), "allow"),
    Addition("shell", ("permission", "bash"), "deny"),
)
_OPENCODE = Host(
    title="OpenCode",
    folder=".config/opencode",
    moved_by=("XDG_CONFIG_HOME", "opencode"),
    credentials=r"/opencode/(mcp-)?auth\.json",
    files=(
        HostSettings(("term-mcp.mjs",), plugin="opencode.mjs"),
        HostSettings(("opencode.jsonc", "opencode.json"), _OPENCODE_SETTINGS, tolerates=_LENIENT),
    ),
    managed=(
        HostSettings((f"{_OPENCODE_SYSTEM}/term-mcp.mjs",), plugin="opencode.mjs"),
        HostSettings(
            (f"{_OPENCODE_SYSTEM}/opencode.json",), _OPENCODE_SETTINGS, tolerates=_LENIENT
        ),
    ),
    hooks=Hooks(
        tools={
            "shell": "bash",
            "read": "read",
            "search": "grep",
            "edit": "write edit multiedit",
            "patch": "apply_patch patch",
        },
        mcp_tool=".*_",
        denial=_PERMISSION_DENIED,
    ),
    entry_file="opencode.json in the project",
    types=("local", "remote"),
    token=f"{{env:{TOKEN_VARIABLE}}}",
)

_COPILOT_HOOK = {"type": "command", "bash": HOOK, "timeoutSec": HOOK_TIMEOUT_S}
_COPILOT_HOOKS = tuple(
    _hooks(
        "preToolUse",
        "postToolUse postToolUseFailure",
        {**_COPILOT_HOOK, "matcher": "create|edit|str_replace_editor|apply_patch"},
        _COPILOT_HOOK,
    )
)
_VERSIONED = '{\n  "version": 1\n}\n'
_COPILOT = Host(
    title="Copilot CLI",
    folder=".copilot",
    moved_by=("COPILOT_HOME", ""),
    scratch="session-state/[^/]+/files/.+",
    files=(
        HostSettings(("mcp-config.json",), (_server("mcpServers"),), tolerates=_LENIENT),
        HostSettings(("hooks/term-mcp.json",), _COPILOT_HOOKS, _VERSIONED),
        HostSettings(
            ("settings.json",), hooks_off=(("disableAllHooks",), True), tolerates=_LENIENT
        ),
    ),
    managed=(
        HostSettings(("/etc/github-copilot/policy.d/term-mcp.json",), _COPILOT_HOOKS, _VERSIONED),
    ),
    advice="No setting removes its shell, so the hook refuses it. To spare the model that turn, "
    "start it with --excluded-tools bash.",
    managed_advice="It has no managed list of servers, so each user also runs `connect`.",
    hooks=Hooks(
        tools={
            "shell": "bash write_bash powershell write_powershell",
            "read": "view",
            "search": "grep rg",
            "edit": "create edit str_replace_editor",
            "patch": "apply_patch",
        },
        search_keys={"grep": "paths", "rg": "paths"},
        mcp_tool=".*-",
        denial=_PERMISSION_DENIED,
        own_tools=(f"{SERVER_NAME}-terminal_", {"permissionDecision": "allow"}),
    ),
    entry_file="~/.copilot/mcp-config.json",
    types=("stdio", "http"),
    loaded={"tools": ["*"]},
    variable_mark="$",
    session_variable=("copilot-cli", "COPILOT_AGENT_SESSION_ID"),
)

_CURSOR_SYSTEM = _for_system("/etc/cursor", "/Library/Application Support/Cursor")
_CURSOR_HOOK = {"command": HOOK, "timeout": HOOK_TIMEOUT_S}
_CURSOR_HOOKS = tuple(
    _hooks(
        "preToolUse",
        "postToolUse postToolUseFailure",
        {**_CURSOR_HOOK, "matcher": "Write|Delete"},
        {**_CURSOR_HOOK, "failClosed": True},
    )
)
_CURSOR = Host(
    title="Cursor",
    folder=".cursor",
    files=(
        HostSettings(("mcp.json",), (_server("mcpServers"),)),
        HostSettings(("hooks.json",), _CURSOR_HOOKS, _VERSIONED),
    ),
    managed=(HostSettings((f"{_CURSOR_SYSTEM}/hooks.json",), _CURSOR_HOOKS, _VERSIONED),),
    advice="Allow the tools of `term` in Cursor's settings. No setting removes its shell, so the "
    "hook refuses it. This was not tested in Cursor.",
    managed_advice="It has no managed list of servers, so each user also runs `connect`.",
    hooks=Hooks(
        tools={"shell": "Shell", "read": "Read", "search": "Grep", "edit": "Write Delete"},
        mcp_tool="MCP:",
        denial={"permission": "deny", "user_message": REASON, "agent_message": REASON},
        no_opinion={"permission": "allow"},
    ),
    entry_file=".cursor/mcp.json in the project",
    project="${workspaceFolder}",
    token=_EDITOR_TOKEN,
    variable_mark="${",
)

HOSTS = {
    "dsh": _DSH,
    "claude-code": _CLAUDE_CODE,
    "claude-desktop": Host(
        title="Claude Desktop",
        folder=f"{_APPLICATIONS}/Claude",
        files=(HostSettings(("claude_desktop_config.json",), (_server("mcpServers"),)),),
        advice="It is in no project, so it works in this folder until you connect it from another.",
        entry_file="claude_desktop_config.json",
        project=None,
        token=None,
    ),
    "codex": _CODEX,
    "copilot": _COPILOT,
    "cursor": _CURSOR,
    "vscode": Host(
        title="VS Code",
        folder=f"{_APPLICATIONS}/Code/User",
        files=(HostSettings(("mcp.json",), (_server("servers"),), tolerates=_LENIENT),),
        advice="Its own shell and file tools are neither guarded nor recorded.",
        entry_file=".vscode/mcp.json in the project",
        types=("stdio", "http"),
        project="${workspaceFolder}",
        token=_EDITOR_TOKEN,
        variable_mark="${",
    ),
    "gemini": _GEMINI,
    "opencode": _OPENCODE,
}


def host_name(typed: str) -> str:
    name = "-".join(typed.lower().replace("_", " ").split())
    if name not in HOSTS:
        raise BadInput(f"{typed[:80]!r} is not a host that we know. Use {', '.join(HOSTS)}.")
    return name


def session_at_launch(client: str, environ: Mapping[str, str] = os.environ) -> str:
    """The id of the session for which a client of that name started this process, if it told."""
    named = (host.session_variable for host in HOSTS.values() if host.session_variable)
    return next((environ.get(variable, "") for name, variable in named if name == client), "")


def with_values(template: object, values: Mapping[str, object]) -> object:
    """A copy in which each string that is a key of `values` is replaced."""
    if isinstance(template, dict):
        return {key: with_values(item, values) for key, item in template.items()}
    if isinstance(template, list):
        return [with_values(item, values) for item in template]
    return values.get(template, template) if isinstance(template, str) else template
