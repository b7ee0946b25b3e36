"""The hook's process: it hands the host's payload to a running server and prints the reply.

A host waits for this at every tool call, so it imports nothing of ours unless no server answers.

Each server has two entries in TERM_MCP_HOME/hooks: a socket, and a notice with its workspace and a
token. On the socket the server sends one byte, the client a line of JSON and then the payload, and
the server its reply. Landlock lets a command connect to any socket, but not read the token.
"""

import _socket
import json
import os
import signal
import sys

FOLDER = "hooks"
SOCKET_ENDING, NOTICE_ENDING = ".socket", ".json"
MAX_PAYLOAD_BYTES = 128 << 20
# Every host stops the tool on this exit code, and shows the model what is on stderr.
STOP = 2
DEADLINE_S = 100
# A server that is suspended with its host does not send its first byte.
_GREETING_S = 0.5
_ANCESTORS = 3


def run(host: str, env_file: str | None) -> int:
    """Returns the exit code. Whatever goes wrong, the tool does not run."""

    def give_up(*_: object) -> None:
        os.write(2, failure_text(host, f"There was no answer in {DEADLINE_S} s.").encode())
        os._exit(STOP)

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(DEADLINE_S)
    try:
        payload = sys.stdin.buffer.read(MAX_PAYLOAD_BYTES + 1)
        request: dict[str, object] = {
            "host": host,
            "env_file": env_file and os.path.abspath(env_file),
            "environ": dict(os.environ),
            "project": _project(payload),
        }
        reply = _ask_servers(request, payload)
        if reply is None:
            from transport.hosts.hooks.without_server import answer_without_server

            reply = answer_without_server(request, payload)
    except Exception as error:
        reply = {"answer": None, "failure": failure_text(host, str(error) or repr(error))}
    if reply["failure"]:
        os.write(2, str(reply["failure"]).encode(errors="backslashreplace"))
        return STOP
    if reply["answer"] is not None:
        os.write(1, json.dumps(reply["answer"]).encode() + b"\n")
    return 0


def failure_text(host: str, cause: str) -> str:
    return f"term-mcp's hook failed. {cause} {way_out(host)}\n"


def way_out(host: str) -> str:
    return (
        "The user can run `term-mcp doctor` to find the fault, "
        f"or `term-mcp disconnect {host}` to work without term-mcp."
    )


def socket_address(folder: str, descriptor: int, name: str) -> str:
    """An address holds about 100 bytes. Linux reaches any folder through its descriptor."""
    return f"/proc/self/fd/{descriptor}/{name}" if sys.platform == "linux" else f"{folder}/{name}"


def _project(payload: bytes) -> str:
    """WORKSPACE_ROOT, taken from the folder that the host says it is in."""
    named = os.path.expanduser(os.environ.get("WORKSPACE_ROOT", ""))
    try:
        fields = {} if os.path.isabs(named) else json.loads(payload)
        folder = next(iter(fields.get("workspace_roots") or ()), None) or fields.get("cwd") or ""
        return os.path.realpath(os.path.join(folder, named))
    except (ValueError, TypeError, AttributeError, RecursionError):
        # Whoever answers will say what is wrong with the payload.
        return os.path.realpath(named)


def _ask_servers(request: dict[str, object], payload: bytes) -> dict[str, object] | None:
    """The server that our own host started comes first. After it, any of this project will do."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    folder = os.path.join(os.environ.get("TERM_MCP_HOME") or f"{state}/term-mcp", FOLDER)
    project, ancestors, servers = str(request["project"]), _ancestors(), []
    for name, notice in _notices(folder):
        is_own = notice["host_process"] in ancestors
        holds_project = f"{project}/".startswith(f"{notice['workspace']}/")
        if project == notice["workspace"] or (is_own and holds_project):
            servers.append((is_own, name, notice["token"]))
    for is_own, name, token in sorted(servers, reverse=True):
        header = json.dumps({**request, "token": token, "is_own_server": is_own}).encode()
        if reply := _exchange(folder, name, header + b"\n" + payload):
            return dict(json.loads(reply))
    return None


def _notices(folder: str) -> list[tuple[str, dict[str, object]]]:
    notices = []
    for name in os.listdir(folder) if os.path.isdir(folder) else ():
        if name.endswith(NOTICE_ENDING):
            try:
                with open(f"{folder}/{name}", "rb") as file:
                    notices.append((name.removesuffix(NOTICE_ENDING), json.load(file)))
            except (OSError, ValueError):
                # Its server is starting or ending.
                continue
    return notices


def _exchange(folder: str, name: str, message: bytes) -> bytes:
    """Empty if that server is dead or does not answer."""
    descriptor = os.open(folder, os.O_RDONLY)
    # `socket` would add 4 ms, to make enums of this module's constants.
    server = _socket.socket(_socket.AF_UNIX)
    try:
        server.settimeout(_GREETING_S)
        server.connect(socket_address(folder, descriptor, name + SOCKET_ENDING))
        server.recv(1)
        server.settimeout(None)
        server.sendall(message)
        server.shutdown(_socket.SHUT_WR)
        return b"".join(iter(lambda: server.recv(1 << 16), b""))
    except OSError:
        return b""
    finally:
        server.close()
        os.close(descriptor)


def _ancestors() -> list[int]:
    """A shell or two may stand between the host and its hook. Only Linux shows who they are."""
    found = [os.getppid()]
    try:
        while len(found) < _ANCESTORS:
            with open(f"/proc/{found[-1]}/stat", "rb") as file:
                found.append(int(file.read().rpartition(b")")[2].split()[1]))
    except OSError:
        pass
    return found
