"""A real terminal, through tmux on a private socket."""

import os
import shlex
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager

import pytest

from cli.terminal.keyboard import PAUSE_S
from tests.support import TERM_MCP, eventually


class Terminal:
    def __init__(self, socket):
        self.socket = socket

    def tmux(self, *arguments):
        command = ["tmux", "-u", "-f", "/dev/null", "-S", self.socket, *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def shows(self, text):
        """The screen, once it holds `text`."""

        def screen():
            captured = self.tmux("capture-pane", "-p", "-J")
            return text in captured and captured

        return eventually(screen)

    def press(self, *keys):
        self.tmux("send-keys", *keys)

    def answer(self, *keys):
        """Types a line after a pause, as a person who has read the question would."""
        time.sleep(PAUSE_S + 0.3)
        self.press(*keys, "Enter")

    def paste(self, text):
        time.sleep(PAUSE_S + 0.3)
        self.tmux("set-buffer", text, ";", "paste-buffer", "-p")


@contextmanager
def terminal(*arguments):
    """Run term-mcp. Its exit status stays on the screen as `exit=N`."""
    if not shutil.which("tmux") and not os.environ.get("CI"):
        pytest.skip("tmux is not installed")
    script = f"trap : INT; {shlex.join([TERM_MCP, *arguments])}; echo exit=$?; read _"
    with tempfile.TemporaryDirectory() as folder:
        session = Terminal(f"{folder}/socket")
        session.tmux("new-session", "-d", "-x", "110", "-y", "30", "sh", "-c", script)
        try:
            yield session
        finally:
            session.tmux("kill-server")
