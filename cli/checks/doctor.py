"""Checks of this machine's set-up. None of them writes to the user's ledger."""

import asyncio
import os
import platform
import shlex
import shutil
import sqlite3
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec
from anyio import to_thread
from msgspec import Struct

from cli.checks.hosts import describe_host
from cli.checks.workspace_tools import layout_faults, tool_faults, tools_in
from ledger.config.boundary import Boundary
from ledger.config.env_hint import env_file_hint
from ledger.config.environment import Environment
from ledger.config.policy_file import load_operator_policy
from ledger.config.settings import PARSERS, SECRET_NAMES, Settings, check_workspace
from ledger.errors import Problem
from ledger.sandbox.sandbox import Sandbox
from ledger.store.home import Home, read_key
from ledger.store.machine import network_file_system
from ledger.workspace.store import size_on_disk
from projections.display.amounts import Progress, counted
from projections.verification.verifier import verify_ledger
from transport.hosts.status import installed_hosts

READ_PROGRAMS = "cat ls head tail wc find grep sed awk sort uniq cut diff stat du git"
LOW_DISK_BYTES = 100 << 20
ROUND_TRIP_TIMEOUT_S = 30


class Check(Struct, frozen=True):
    name: str
    status: Literal["ok", "warning", "failed"]
    # Unless all is well, the cause and then the fix.
    detail: str


def check_python() -> Check:
    versions = f"{platform.python_version()} with SQLite {sqlite3.sqlite_version}"
    return Check("python", "ok", f"{versions} on {platform.system()}")


async def examine(
    settings: Settings, command: Sequence[str], *, connectivity: bool, progress: Progress
) -> list[Check]:
    """`command` starts term-mcp. A check that needs what has just failed is left out."""

    def in_thread(check: Callable[..., Check], *more: object) -> Awaitable[Check]:
        return to_thread.run_sync(check, settings, *more)

    checks = [check_python(), *_programs(settings), _settings(settings)]
    needed = [
        await _attempt("workspace", in_thread(_workspace)),
        await _attempt("policy", in_thread(_policy)),
    ]
    checks += needed
    checks.append(await _attempt("keys", in_thread(_keys)))
    checks.append(await _attempt("ledger", in_thread(_ledger, progress)))
    if all(check.status != "failed" for check in needed):
        opened: list[Environment] = []
        checks.append(await _attempt("sandbox", _sandbox(settings, opened)))
        for environment in opened:
            checks.append(await _attempt("layout", in_thread(_layout, environment)))
            checks.append(await _attempt("tools", in_thread(_tools, environment)))
            checks.append(await _attempt("stdio", _round_trip(settings, command)))
    for name in installed_hosts():
        checks.append(await _attempt(name, in_thread(_host, name)))
    if connectivity:
        checks.append(await _attempt("advisor", _advisor(settings)))
    return checks


async def _attempt(name: str, check: Awaitable[Check]) -> Check:
    try:
        return await check
    except Problem as problem:
        return Check(name, "failed", str(problem))
    except OSError as error:
        return Check(name, "failed", f"{error}. Check that path and its permissions.")


def _programs(settings: Settings) -> list[Check]:
    path = Environment(settings).read["PATH"]
    names = READ_PROGRAMS.split()
    programs = Check("programs", "ok", ", ".join(names))
    if missing := [name for name in names if not shutil.which(name, path=path)]:
        fault = f"Not on PATH outside the workspace: {', '.join(missing)}."
        fix = "Install them or extend PATH; until then, commands that use them fail."
        programs = Check("programs", "warning", f"{fault} {fix}")
    if shell := shutil.which("bash", path=path):
        return [Check("shell", "ok", f"{shell}, for every line that is not plain"), programs]
    fault = "No bash on PATH, so only plain lines can run. Install bash, or add /bin to PATH."
    return [Check("shell", "warning", fault), programs]


def _settings(settings: Settings) -> Check:
    if hint := env_file_hint(settings):
        return Check("settings", "warning", hint)
    log = settings.audit_log
    if log and not os.access(log if os.path.exists(log) else log.parent, os.W_OK):
        fix = "Name a file in a folder that you can write."
        return Check("settings", "failed", f"AUDIT_LOG ({log}) cannot be written. {fix}")
    for path in settings.env_files:
        is_shared = path.is_file() and path.stat().st_mode & 0o077
        if is_shared and path.parent != settings.term_mcp_home and settings.secrets():
            fault = f"Other users can read {path}, which may hold a token or key."
            return Check("settings", "warning", f"{fault} Run `{_chmod('600', path)}`.")
    network = settings.network_word
    files = "".join(f"; read {path}" for path in settings.env_files)
    mode = f"{settings.approval_mode} mode unless a host sets its own"
    return Check("settings", "ok", f"{mode}, network {network}{files}")


def _workspace(settings: Settings) -> Check:
    check_workspace(settings)
    path = settings.workspace_root
    if not os.access(path, os.R_OK | os.X_OK):
        fix = "Fix its permissions, or set WORKSPACE_ROOT to another folder."
        return Check("workspace", "failed", f"You cannot read {path}. {fix}")
    if settings.approval_mode != "inspect" and not os.access(path, os.W_OK):
        fix = "Fix its permissions, or use APPROVAL_MODE=inspect."
        return Check("workspace", "warning", f"{path} is read-only, so writes will fail. {fix}")
    return Check("workspace", "ok", str(path))


def _policy(settings: Settings) -> Check:
    policy = load_operator_policy(settings)
    administrator = settings.administrator
    own = len(policy.rules) - (len(administrator.policy.rules) if administrator else 0)
    detail = "the built-in rules"
    detail += f", and {counted(own, 'rule')} in {settings.policy_file}" if policy.text else ""
    detail += f", within the administrator's {administrator.path}" if administrator else ""
    if administrator and administrator.overridden:
        overridden = ", ".join(administrator.overridden)
        return Check("policy", "warning", f"{detail}, which does not allow {overridden}.")
    return Check("policy", "ok", detail)


def _host(settings: Settings, name: str) -> Check:
    is_well, detail = describe_host(settings, name)
    return Check(name, "ok" if is_well else "warning", detail)


def _keys(settings: Settings) -> Check:
    home = Home(settings.term_mcp_home)
    if not home.database.exists():
        return Check("keys", "ok", "made at first use")
    for path in (home.signing_key, home.receipt_key):
        read_key(path)
    modes = {home.path: "700", home.signing_key: "600", home.receipt_key: "600"}
    if fixes := [_chmod(mode, path) for path, mode in modes.items() if path.stat().st_mode & 0o077]:
        fix = f"Run `{'; '.join(fixes)}`. If one was copied, `term-mcp ledger archive` replaces it."
        return Check("keys", "failed", f"The keys' permissions are open to other users. {fix}")
    return Check("keys", "ok", "readable by you alone")


def _ledger(settings: Settings, progress: Progress) -> Check:
    home = settings.term_mcp_home
    nearest = next(folder for folder in (home, *home.parents) if os.path.exists(folder))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        fault = f"{nearest} is not a folder that you can write, and nothing runs without a record."
        return Check("ledger", "failed", f"{fault} Fix that, or set TERM_MCP_HOME to another.")
    report = verify_ledger(home, progress=progress)
    report.require_ok()
    if (free := shutil.disk_usage(nearest).free) < LOW_DISK_BYTES:
        fault = f"Only {free >> 20} MiB is free in {nearest}, and nothing runs on a full disk."
        return Check("ledger", "warning", f"{fault} Free some, or see `term-mcp ledger prune`.")
    if kind := network_file_system(nearest):
        fault = (
            f"{home} is on a shared file system ({kind}). It serves one machine at a time, and "
            "is safe only if that file system's locks and syncs work."
        )
        return Check("ledger", "warning", f"{fault} Set TERM_MCP_HOME to a folder on a local disk.")
    state = f"{counted(report.events, 'event')} verified" if report.events else "none yet"
    sizes = (
        size_on_disk(path) / (1 << 20) for path in (Home(home).database, Home(home).saved_files)
    )
    taken = "; the ledger takes {:,.1f} MiB, and saved files {:,.1f} MiB".format(*sizes)
    return Check("ledger", "ok", f"{state}, in {home}{taken if report.events else ''}")


async def _sandbox(settings: Settings, opened: list[Environment]) -> Check:
    """Adds the sandbox's environment to `opened`, for the checks that follow."""
    sandbox = await Sandbox.open(settings, Boundary(settings, load_operator_policy(settings)))
    await sandbox.close()
    opened.append(sandbox.environment)
    if settings.administrator:
        settings.administrator.check_sandbox(sandbox.level, sandbox.advice)
    if sandbox.level == "full":
        return Check("sandbox", "ok", f"full, by {sandbox.backend}")
    return Check("sandbox", "warning", f"The level is {sandbox.level}. {sandbox.advice}")


def _layout(settings: Settings, environment: Environment) -> Check:
    if faults := layout_faults(Boundary(settings, load_operator_policy(settings)), environment):
        return Check("layout", "warning", " ".join(faults))
    return Check("layout", "ok", "commands can change the whole project")


def _tools(settings: Settings, environment: Environment) -> Check:
    tools = tools_in(environment)
    if faults := tool_faults(settings, environment, tools):
        return Check("tools", "warning", " ".join(faults))
    names = ", ".join(tool.name for tool in tools)
    offline = "; without the network, only with what you have cached" * (not settings.allow_network)
    return Check(
        "tools", "ok", names + offline if tools else "no known package manager is used here"
    )


async def _round_trip(settings: Settings, command: Sequence[str]) -> Check:
    """Run `pwd` as a host would, with these settings but a scratch ledger."""
    variables = {name: value for name, value in os.environ.items() if name not in PARSERS}
    variables |= {**settings.described(), **dict.fromkeys((*SECRET_NAMES, "AUDIT_LOG"), "")}
    if not settings.policy_file.exists():
        del variables["POLICY_FILE"]
    pipe = asyncio.subprocess.PIPE
    with tempfile.TemporaryDirectory(dir=Environment(settings).temp.parent) as home:
        env = {**variables, "TERM_MCP_HOME": home, "LOG_LEVEL": "WARNING"}
        server = await asyncio.create_subprocess_exec(
            *command, "stdio", env=env, stdin=pipe, stdout=pipe, stderr=pipe
        )
        try:
            fault = await asyncio.wait_for(_converse(server), ROUND_TRIP_TIMEOUT_S)
        except asyncio.TimeoutError:
            fault = f"There was no answer in {ROUND_TRIP_TIMEOUT_S} s."
        finally:
            with suppress(ProcessLookupError):
                server.terminate()
            _, log = await server.communicate()
    if fault:
        fix = "`LOG_LEVEL=DEBUG term-mcp run pwd` shows more."
        said = " ".join(log.decode(errors="replace").split())[-400:]
        return Check("stdio", "failed", " ".join(filter(None, (fault, said, fix))))
    return Check("stdio", "ok", "a server started, listed its tools and ran pwd")


async def _converse(server: asyncio.subprocess.Process) -> str | None:
    """What went wrong, if anything."""
    assert server.stdin and server.stdout
    client = {"name": "term-mcp doctor", "version": "1"}
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
    call = {"name": "terminal_run", "arguments": {"command": "pwd", "wait_seconds": 20}}
    for method, params in (("initialize", hello), ("tools/list", {}), ("tools/call", call)):
        request = {"jsonrpc": "2.0", "id": method, "method": method, "params": params}
        try:
            server.stdin.write(msgspec.json.encode(request) + b"\n")
            result = msgspec.json.decode(await server.stdout.readline())["result"]
        except (ValueError, KeyError, RuntimeError):
            return f"The server gave no result for {method}."
        if method == "initialize":
            server.stdin.write(b'{"jsonrpc":"2.0","method":"notifications/initialized"}\n')
    if result.get("structuredContent", {}).get("status") == "succeeded":
        return None
    return f"pwd did not succeed: {' '.join(result['content'][0]['text'].split())}"


async def _advisor(settings: Settings) -> Check:
    from transport.console.advisor import check_connectivity

    return Check("advisor", "ok", await check_connectivity(settings))


def _chmod(mode: str, path: Path) -> str:
    return shlex.join(("chmod", mode, str(path)))
