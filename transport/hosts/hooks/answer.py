"""Answers one call of a host's hook, in the same way inside a server and without one."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from ledger.config.settings import Settings, load_settings
from ledger.engine.history.edits import Edit
from ledger.engine.sessions import Session
from ledger.errors import BadInput, Problem, Refusal
from ledger.store.home import Home
from transport.hosts.entries import NOT_CARRIED
from transport.hosts.hooks.client import failure_text, way_out
from transport.hosts.hooks.guard import ToolGuard
from transport.hosts.hooks.payload import ToolUse, read_payload
from transport.hosts.known import HOSTS, REASON, host_name, session_at_launch, with_values


class HookRequest(Struct, frozen=True):
    """What `client` sends with the payload."""

    host: str
    env_file: str | None
    environ: dict[str, str]
    project: str
    is_own_server: bool = False
    token: str = ""

    def settings(self, flags: Mapping[str, object]) -> Settings:
        environ = {name: text for name, text in self.environ.items() if name not in NOT_CARRIED}
        return load_settings(
            flags, env_file=Path(self.env_file) if self.env_file else None, environ=environ
        )


class HookReply(Struct, frozen=True):
    # For the host, in its own format.
    answer: object = None
    failure: str = ""


class HookCall:
    """First `judge`. Where that gives no reply, record the `edit`, and then `reply`."""

    def __init__(self, request: HookRequest, payload: bytes) -> None:
        self._request, self._payload = request, payload
        self._name = host_name(request.host)
        self._host = HOSTS[self._name]
        if self._host.hooks is None:
            raise BadInput(f"{self._host.title} has no hooks.")
        self._hooks = self._host.hooks
        self._use: ToolUse | None = None
        self._paths: tuple[str, ...] = ()

    def judge(self, *settings: Settings) -> HookReply | None:
        """The call must pass under each of the settings, which share a workspace. Blocks."""
        _note_call(settings[0].term_mcp_home, self._name)
        try:
            self._use = use = read_payload(self._hooks, self._payload)
            if use and self._hooks.own_tools and use.tool.startswith(self._hooks.own_tools[0]):
                return HookReply(self._hooks.own_tools[1])
            if use and use.kind:
                guards = [ToolGuard(each, self._request.environ) for each in settings]
                for guard in () if use.is_done else guards:
                    guard.check(use)
                self._paths = guards[0].edited_paths(use) if use.kind == "edit" else ()
        except Problem as problem:
            return self.reply(problem)
        return None if self._paths else self.reply()

    def edit(self, workspace: Path, connection: Session | None = None) -> Edit:
        """`connection` is the session of the server that this host started, inside that server."""
        use, variable = self._use, self._host.session_variable
        assert use
        # An edit joins the session that the same host's commands get.
        if connection is None or self._host.names_session_in_calls:
            connection = Session.of_host(use.session, workspace)
        elif variable and (at_launch := session_at_launch(variable[0])):
            connection = Session.of_host(at_launch, workspace)
        return Edit(self._name, use.tool, self._paths, connection, use.is_done, use.call)

    def reply(self, problem: Problem | None = None) -> HookReply:
        if problem is None:
            return HookReply(self._hooks.no_opinion)
        if self._use and self._use.is_done:
            cause = f"The edit was made, but is not on record as this host's. {problem}"
            return HookReply(failure=failure_text(self._name, cause))
        reason = f"term-mcp: {problem}"
        if not isinstance(problem, Refusal):
            reason += f" {way_out(self._name)}"
        return HookReply(with_values(self._hooks.denial, {REASON: reason}))


def call_mark(home: Path, name: str) -> Path:
    """A file whose time is that of the host's last call."""
    return home / "hosts" / f"{name}.called"


def _note_call(home: Path, name: str) -> None:
    mark = call_mark(home, name)
    with suppress(OSError):
        if not mark.parent.exists():
            Home(home).create()
            mark.parent.mkdir()
        mark.touch()
