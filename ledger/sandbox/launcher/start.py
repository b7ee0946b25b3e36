"""Starting one program with its pipes and redirects."""

from __future__ import annotations

import errno
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import Any, NoReturn

    from ledger.sandbox.launcher.terminal import PseudoTerminal
else:
    import _signal as signal

NOT_FOUND, CANNOT_RUN, BAD_REDIRECT = 127, 126, 1
# The launcher catches these rather than ignoring them, because an ignored signal outlives exec.
CAUGHT_SIGNALS = (signal.SIGCHLD, signal.SIGPIPE, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_OPEN_FLAGS = {
    "read": os.O_RDONLY,
    "write": os.O_WRONLY | os.O_CREAT | os.O_TRUNC,
    "append": os.O_WRONLY | os.O_CREAT | os.O_APPEND,
}


class Starter:
    def __init__(self, environment: dict[str, str], terminal: PseudoTerminal | None) -> None:
        self._environment = environment
        self._terminal = terminal
        self.null = os.open(os.devnull, os.O_RDWR)

    def start(self, spawn: tuple[Any, ...], stdin: int, stdout: int, stderr: int) -> int:
        """The pid of a process that leads a new group, and that reports its own failure to run."""
        program, argv, cwd, variables, redirects = spawn
        environment = {**self._environment, "PWD": cwd}
        environment.update(variables)
        copies = [(stdin, 0), (stdout, 1), (stderr, 2)]
        for fd, action, target in redirects:
            if action == "duplicate" and target in (0, 1, 2) and fd <= 2:
                copies.append((target, fd))
            elif target == os.devnull and fd <= 2:
                copies.append((self.null, fd))
            else:
                break
        if len(copies) == 3 + len(redirects) and "/" in program and not self._terminal:
            actions = [(os.POSIX_SPAWN_DUP2, source, fd) for source, fd in copies]
            try:
                os.chdir(cwd)
                return os.posix_spawn(program, argv, environment, file_actions=actions, setpgroup=0)
            except (OSError, ValueError):
                pass
        # Files are opened in a true fork. Opened here or in posix_spawn's child, a FIFO would
        # block the launcher, and a link to /proc/self would hand over its memory and descriptors.
        pid = os.fork()
        if pid == 0:
            try:
                _become_child(copies[:3], self._terminal)
                _execute(program, argv, cwd, environment, redirects)
            finally:
                os._exit(CANNOT_RUN)
        try:
            # The leader of a group could not start the session that a terminal needs.
            if not self._terminal:
                os.setpgid(pid, pid)
        except OSError:
            pass
        return pid


def input_from(data: bytes, folder: str) -> int:
    """A descriptor that reads `data`: as in bash, a pipe if it fits, or else a nameless file."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    written = os.write(writer, data)
    os.close(writer)
    if written == len(data):
        return reader
    os.close(reader)
    if hasattr(os, "memfd_create"):
        fd = os.memfd_create("input")
    else:
        path = f"{folder}/{os.urandom(8).hex()}"
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        os.unlink(path)
    with open(fd, "wb", closefd=False) as file:
        file.write(data)
    os.lseek(fd, 0, os.SEEK_SET)
    return fd


def _become_child(copies: list[tuple[int, int]], terminal: PseudoTerminal | None) -> None:
    signal.set_wakeup_fd(-1)
    for number in (*CAUGHT_SIGNALS, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
    if terminal:
        terminal.take_control()
    else:
        os.setpgid(0, 0)
    for source, fd in copies:
        os.dup2(source, fd)
    os.closerange(3, max(map(int, os.listdir("/dev/fd"))) + 1)


def _execute(
    program: str,
    argv: tuple[str, ...],
    cwd: str,
    environment: dict[str, str],
    redirects: tuple[tuple[int, str, Any], ...],
) -> NoReturn:
    try:
        os.chdir(cwd)
    except (OSError, ValueError) as error:
        _fail(f"cd: {cwd}", error, BAD_REDIRECT)
    for fd, action, target in redirects:
        try:
            _redirect(fd, action, target, environment["TMPDIR"])
        except (OSError, ValueError, OverflowError) as error:
            _fail("here-document" if action == "data" else target, error, BAD_REDIRECT)
    try:
        try:
            os.execvpe(program, argv, environment)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
        # Bash takes an executable text file with no `#!` line for a script of its own.
        os.execvpe("bash", ("bash", "--", program, *argv[1:]), environment)
    except FileNotFoundError as error:
        if os.path.isfile(program):
            _fail(argv[0], "its interpreter was not found; check its #! line", NOT_FOUND)
        _fail(argv[0], error if "/" in argv[0] else "command not found", NOT_FOUND)
    except (OSError, ValueError) as error:
        _fail(argv[0], error, CANNOT_RUN)


def _redirect(fd: int, action: str, target: Any, temp: str) -> None:
    if action == "duplicate":
        os.dup2(target, fd)
        return
    if action == "data":
        opened = input_from(target, temp)
    else:
        opened = os.open(target, _OPEN_FLAGS[action], 0o666)
    if opened != fd:
        os.dup2(opened, fd)
        os.close(opened)
    os.set_inheritable(fd, True)


def complaint(subject: object, cause: object) -> bytes:
    return os.fsencode(f"term-mcp: {subject}: {getattr(cause, 'strerror', cause)}\n")


def _fail(subject: object, cause: object, exit_code: int) -> NoReturn:
    try:
        os.write(2, complaint(subject, cause))
    finally:
        os._exit(exit_code)
