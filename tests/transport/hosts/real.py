"""The real hosts: how to point each at the scripted model, and what its own tools are called."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from ledger.format.codec import decode_private
from ledger.store.reader import reading
from tests.ledger.sandbox.harness import lacking
from tests.namespaces import isolated
from tests.support import TERM_MCP

HERE = Path(__file__).parent
MODULES = HERE / "programs" / "node_modules"
# Each host has a network of its own, so the port is always free.
PORT = 8400
URL = f"http://127.0.0.1:{PORT}"


def _patch(header, *lines):
    return "apply_patch", "\n".join(["*** Begin Patch", header, *lines, "*** End Patch", ""])


@dataclass
class RealHost:
    program: str
    # With its own prompts answered yes, so that only term-mcp can stop an edit.
    arguments: list
    variables: dict
    shell: tuple
    read: object
    write: object
    replace: object
    search: object = None
    # The file that holds our hooks, from the home folder.
    hooks_file: str = ""
    # The user's settings from before `connect`.
    files: dict = field(default_factory=dict)


_SHELL = {"command": "touch own-shell", "description": "Test"}
_CODEX_SETTINGS = f"""# The scripted model.
model = "gpt-5.5"
model_provider = "scripted"
check_for_update_on_startup = false
analytics.enabled = false
features = {{ plugins = false, apps = false }}

[model_providers.scripted]
name = "scripted"
base_url = "{URL}/v1"
env_key = "MODEL_KEY"
"""
_GEMINI_SETTINGS = """{
  // No account is needed.
  "security": {"auth": {"selectedType": "gemini-api-key"}, "folderTrust": {"enabled": false}},
  "privacy": {"usageStatisticsEnabled": false},
  "general": {"enableAutoUpdate": false, "enableAutoUpdateNotification": false}
}
"""
_OPENCODE_PROVIDER = {
    "npm": "@ai-sdk/openai-compatible",
    "models": {"m": {}},
    "options": {"baseURL": f"{URL}/v1", "apiKey": "none"},
}
_OPENCODE_SETTINGS = {
    "$schema": "https://opencode.ai/config.json",
    "model": "scripted/m",
    "provider": {"scripted": _OPENCODE_PROVIDER},
    "autoupdate": False,
    "permission": {"external_directory": "allow", "read": "allow"},
}

REAL_HOSTS = {
    "claude-code": RealHost(
        "@anthropic-ai/claude-code-linux-x64/claude",
        ["-p", "go", "--permission-mode", "default", "--allowedTools", "Read,Write,Edit,Grep"],
        {
            "ANTHROPIC_BASE_URL": URL,
            "ANTHROPIC_API_KEY": "none",
            "DISABLE_AUTOUPDATER": "1",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        },
        shell=("Bash", _SHELL),
        read=lambda path: ("Read", {"file_path": path}),
        write=lambda path, text: ("Write", {"file_path": path, "content": text}),
        replace=lambda path, old, new: (
            "Edit",
            {"file_path": path, "old_string": old, "new_string": new},
        ),
        search=lambda text: ("Grep", {"pattern": text, "output_mode": "content"}),
        hooks_file=".claude/settings.json",
    ),
    "codex": RealHost(
        ".bin/codex",
        # The last option stands for the person who trusts the hooks, as `connect` asks them to.
        ["exec", "-s", "danger-full-access", "--dangerously-bypass-hook-trust", "go"],
        {"MODEL_KEY": "none"},
        shell=("exec_command", {"cmd": _SHELL["command"]}),
        read=lambda path: ("view_image", {"path": path}),
        write=lambda path, text: _patch(f"*** Add File: {path}", f"+{text.strip()}"),
        replace=lambda path, old, new: _patch(
            f"*** Update File: {path}", "@@", f"-{old}", f"+{new}"
        ),
        hooks_file=".codex/hooks.json",
        files={".codex/config.toml": _CODEX_SETTINGS},
    ),
    "gemini": RealHost(
        ".bin/gemini",
        [
            "-m",
            "gemini-2.5-flash",
            "--approval-mode",
            "auto_edit",
            "--include-directories",
            "..",
            "-p",
            "go",
        ],
        {"GEMINI_API_KEY": "none", "GOOGLE_GEMINI_BASE_URL": URL},
        shell=("run_shell_command", _SHELL),
        read=lambda path: ("read_file", {"file_path": path}),
        write=lambda path, text: ("write_file", {"file_path": path, "content": text}),
        replace=lambda path, old, new: (
            "replace",
            {"file_path": path, "old_string": old, "new_string": new, "instruction": "Test"},
        ),
        search=lambda text: ("grep_search", {"pattern": text}),
        hooks_file=".gemini/settings.json",
        files={".gemini/settings.json": _GEMINI_SETTINGS},
    ),
    "dsh": RealHost(
        ".bin/dsh",
        ["--profile", "headless", "go"],
        {"DEEPSEEK_API_KEY": "none", "DEEPSEEK_BASE_URL": URL, "DSH_TELEMETRY_MODE": "DISABLED"},
        shell=("bash", _SHELL),
        read=lambda path: ("read", {"file_path": path}),
        write=lambda path, text: ("write", {"file_path": path, "content": text}),
        replace=lambda path, old, new: (
            "str_replace_editor",
            {"command": "str_replace", "path": path, "old_str": old, "new_str": new},
        ),
        search=lambda text: ("grep", {"pattern": text}),
        hooks_file=".dsh/term-mcp.mjs",
    ),
    "opencode": RealHost(
        "opencode-linux-x64/bin/opencode",
        ["run", "go"],
        {
            "OPENCODE_DISABLE_MODELS_FETCH": "1",
            "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
            "npm_config_offline": "true",
        },
        shell=("bash", _SHELL),
        read=lambda path: ("read", {"filePath": path}),
        write=lambda path, text: ("write", {"filePath": path, "content": text}),
        replace=lambda path, old, new: (
            "edit",
            {"filePath": path, "oldString": old, "newString": new},
        ),
        search=lambda text: ("grep", {"pattern": text}),
        hooks_file=".config/opencode/term-mcp.mjs",
        files={".config/opencode/opencode.jsonc": json.dumps(_OPENCODE_SETTINGS, indent=2)},
    ),
    "copilot": RealHost(
        "@github/copilot-linux-x64/copilot",
        ["--allow-tool", "write", "--allow-tool", "shell", "--allow-all-paths", "-p", "go"],
        {
            "COPILOT_OFFLINE": "true",
            "COPILOT_AUTO_UPDATE": "false",
            "COPILOT_MODEL": "m",
            "COPILOT_PROVIDER_BASE_URL": f"{URL}/v1",
            "COPILOT_PROVIDER_API_KEY": "none",
        },
        shell=("bash", _SHELL),
        read=lambda path: ("view", {"path": path}),
        write=lambda path, text: ("create", {"path": path, "file_text": text}),
        replace=lambda path, old, new: ("edit", {"path": path, "old_str": old, "new_str": new}),
        search=lambda text: ("grep", {"pattern": text, "output_mode": "content"}),
        hooks_file=".copilot/hooks/term-mcp.json",
    ),
}


def run_step(command, **more):
    return ".*terminal_run", {"command": command, **more}


def events_of(home, kind):
    """The two bodies of each event of that kind."""
    with reading(home) as reader:
        events = list(reader.events(0, reader.size()))
    return [
        (e.public, decode_private(e.public, e.private)) for e in events if type(e.public) is kind
    ]


def program_of(name):
    path = MODULES / REAL_HOSTS[name].program
    if not path.exists():
        lacking(f"{name}, which tests/transport/hosts/programs/install installs")
    return path


class Machine:
    """A user with a home folder of their own, and none of this process's settings."""

    def __init__(self, root, name):
        self.name, self.host = name, REAL_HOSTS[name]
        self.home, self.etc, self.arguments = root / "user", "", self.host.arguments
        self.program = TERM_MCP
        self.ledger = self.home / ".local/state/term-mcp"
        self.variables = {"HOME": str(self.home), "PATH": os.environ["PATH"], "DO_NOT_TRACK": "1"}
        self.variables |= {"TMPDIR": str(root / "tmp"), "LANG": "C.UTF-8"}
        for folder in (self.home, root / "tmp"):
            folder.mkdir()
        for path, text in self.host.files.items():
            self.write(self.home / path, text)

    def write(self, path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def term_mcp(self, folder, *arguments):
        command = [self.program, *arguments]
        done = subprocess.run(
            command, cwd=folder, env=self.variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def attempt(self, folder, steps, command=None):
        """The leader's report, and what the host printed."""
        command = command or [program_of(self.name), *self.arguments]
        leader = [sys.executable, HERE / "lead.py", str(PORT), json.dumps(steps)]
        done = subprocess.run(
            [*isolated(self.etc), *leader, *command],
            cwd=folder,
            env={**self.variables, **self.host.variables, "PWD": str(folder)},
            capture_output=True,
            text=True,
            timeout=200,
        )
        return json.loads(done.stdout or "{}"), done.stderr

    def lead(self, folder, steps, command=None):
        """What the host offered the model, and its answer to each step."""
        report, said = self.attempt(folder, steps, command)
        assert report.get("code") == 0 and len(report["results"]) == len(steps), (report, said)
        return report["tools"], report["results"]
