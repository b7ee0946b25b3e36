"""`person SCREENS PROGRAM` opens Claude Code, and answers its form in the console instead.

It runs inside the host's namespaces, and saves the screen before and after the answer.
"""

import json
import subprocess
import sys
from pathlib import Path

from tests.serving import serving
from tests.support import eventually, term_mcp

screens, program = sys.argv[1:]


def tmux(*words):
    return subprocess.run(
        ["tmux", "-u", "-L", "host", *words], capture_output=True, text=True
    ).stdout


def screen_with(text):
    try:
        return eventually(lambda: text in (shown := tmux("capture-pane", "-p")) and shown, 90)
    except AssertionError:
        sys.exit(f"{text!r} never came:\n{tmux('capture-pane', '-p')}")


with serving() as server:
    tmux("new", "-d", "-x", "100", "-y", "40", program, "--permission-mode", "default")
    # The host takes a prompt before its servers are up. Each of ours leaves a notice when it is.
    eventually(lambda: len(list(Path.home().glob(".local/state/term-mcp/hooks/*.json"))) == 2, 90)
    screen_with("for shortcuts")
    tmux("send-keys", "go")
    screen_with("go\n")
    tmux("send-keys", "Enter")
    asking = screen_with("Run this command")
    (request,) = json.loads(term_mcp("approvals", "--json").stdout)
    answer = {"approval_id": request["approval_id"]}
    server.operator.post(f"/api/plans/{request['plan_id']}/approve", json=answer).raise_for_status()
    Path(screens).write_text(json.dumps([asking, screen_with("Done.")]))
