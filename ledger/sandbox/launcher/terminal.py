"""The pseudo-terminal of an interactive job."""

from __future__ import annotations

import os

# A line editor breaks up the echo of a longer line, and redaction would miss a secret at the break.
COLUMNS = 1000
ROWS = 50
# Output goes to a log and not to a screen, so programs are asked for plain, narrow, unpaged text.
VARIABLES = {
    "TERM": "dumb",
    "COLUMNS": "120",
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "PYTHON_BASIC_REPL": "1",
}
_OUTPUT_FLAGS, _LOCAL_FLAGS = 1, 3


class PseudoTerminal:
    """Make it before the launcher is confined: Landlock could grant only every terminal or none."""

    def __init__(self) -> None:
        import fcntl
        import termios

        self._ioctl, self._termios = fcntl.ioctl, termios
        self.ours, self.theirs = os.openpty()
        os.set_blocking(self.ours, False)
        self._unsent = bytearray()
        modes = termios.tcgetattr(self.theirs)
        modes[_OUTPUT_FLAGS] &= ~termios.ONLCR
        termios.tcsetattr(self.theirs, termios.TCSANOW, modes)
        size = memoryview(bytearray(8)).cast("H")
        size[0], size[1] = ROWS, COLUMNS
        fcntl.ioctl(self.theirs, termios.TIOCSWINSZ, size)

    def take_control(self) -> None:
        """In a child: lead a session on this terminal, so that Ctrl-C and /dev/tty work."""
        os.setsid()
        self._ioctl(self.theirs, self._termios.TIOCSCTTY, 0)

    def type(self, keys: bytes = b"") -> bool:
        """Returns whether some keys still wait, because the program is not reading."""
        self._unsent += keys
        try:
            while self._unsent:
                del self._unsent[: os.write(self.ours, self._unsent)]
        except BlockingIOError:
            return True
        return False

    def asks_for_secret(self) -> bool:
        """A line editor also turns the echo off, but only a password is read as a whole line."""
        termios = self._termios
        flags = termios.tcgetattr(self.theirs)[_LOCAL_FLAGS]
        return bool(flags & termios.ICANON and not flags & termios.ECHO)
