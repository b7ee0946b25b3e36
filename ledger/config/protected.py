"""The paths that a host or git will later run, or take orders from, without asking anyone."""

import errno
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

from msgspec import Struct

from ledger.config.git_config import parse_config, read_config, user_config_files
from ledger.files import Stamp, entries, file_stamp, within

# By host: its servers, hooks, plugins and settings, and the definitions that can carry a hook.
_HOSTS = {
    "Claude Code": """.mcp.json .claude/settings.json .claude/settings.local.json .claude/hooks
        .claude/plugins .claude/agents .claude/commands .claude/skills""",
    "Codex": ".codex/config.toml .codex/hooks.json .codex/hooks .codex/rules .agents/plugins",
    "Copilot": """.copilot .github/hooks .github/copilot .github/extensions .github/mcp.json
        .github/lsp.json""",
    "Cursor": ".cursor/mcp.json .cursor/hooks.json .cursor/hooks .cursor/cli.json",
    "DeepSeek Harness": ".dsh",
    "Gemini CLI": """.gemini/settings.json .gemini/.env .gemini/hooks .gemini/extensions
        .gemini/policies .gemini/agents .gemini/commands""",
    "OpenCode": "opencode.json opencode.jsonc .opencode",
    "VS Code": ".vscode/mcp.json",
}
HOST_FILES = tuple(name for names in _HOSTS.values() for name in names.split())
# Hosts read the same names, and these, in the home folder. They may be links into a workspace.
_USER_HOST_FILES = (*HOST_FILES, ".claude.json", ".config/opencode")

GIT_CONFIG_FILES = ("config", "config.worktree")
# `commondir` would point git at another folder's hooks and configuration.
GIT_FILES = ("hooks", *GIT_CONFIG_FILES, "commondir")
# git's keys cannot be escaped or split, so a file without these words names no such path.
_PATH_WORDS = (b"include", b"hookspath", b"fsmonitor")
_MAX_INCLUDED_FILES = 100
_SWITCHES = ("true", "false", "yes", "no", "on", "off", "1", "0")
# The hooks that git runs on a developer's machine.
_HOOKS = """applypatch-msg pre-applypatch post-applypatch pre-commit pre-merge-commit commit-msg
    prepare-commit-msg post-commit pre-rebase post-checkout post-merge pre-push pre-auto-gc
    post-rewrite reference-transaction post-index-change sendemail-validate"""


class Survey(Struct, frozen=True):
    """Where some paths lead at one moment."""

    # Real paths, by whether something is there.
    present: tuple[str, ...]
    absent: tuple[str, ...]
    # Each link on the way, and its text.
    links: dict[str, str]
    # The other entries on the way, and the outermost ones that are missing.
    passed: tuple[str, ...]
    first_missing: tuple[str, ...]

    def is_current(self) -> bool:
        """Whether they still lead there. It is several times cheaper than another survey."""
        try:
            return not (
                any(os.access(path, os.F_OK, follow_symlinks=False) for path in self.first_missing)
                or any(stat.S_ISLNK(os.lstat(path).st_mode) for path in self.passed)
                or any(os.readlink(path) != text for path, text in self.links.items())
            )
        except OSError:
            return False


def survey(paths: Iterable[str], follow: Mapping[str, str] | None = None) -> Survey:
    """Resolve absolute paths, asking about each folder once. With `follow`, only those links."""
    real = {"": ""}
    links: dict[str, str] = {}
    missing: set[str] = set()
    passed: list[str] = []
    first_missing: list[str] = []

    def resolve(path: str) -> str:
        if path in real:
            return real[path]
        folder, _, name = path.rpartition("/")
        parent = resolve(folder)
        if name in ("", ".", ".."):
            real[path] = parent.rpartition("/")[0] if name == ".." else parent
            return real[path]
        here = real[path] = f"{parent}/{name}"
        if parent in missing:
            missing.add(here)
            return here
        try:
            target = links[here] = os.readlink(here)
        except OSError as error:
            if error.errno == errno.EINVAL:
                passed.append(here)
            else:
                first_missing.append(here)
                missing.add(here)
            return here
        if follow is None or follow.get(here) == target:
            real[path] = resolve(os.path.join(parent or "/", target))
        else:
            missing.add(here)
        return real[path]

    ends = dict.fromkeys(map(resolve, paths))
    return Survey(
        tuple(path for path in ends if path and path not in missing),
        tuple(path for path in ends if path in missing),
        links,
        tuple(passed),
        tuple(first_missing),
    )


def inner_git_folders(git_folder: str) -> Iterator[str]:
    """The git folders of a repository's submodules and linked worktrees, at any depth."""
    pending = [f"{git_folder}/modules", f"{git_folder}/worktrees"]
    for folder in pending:
        if os.access(f"{folder}/HEAD", os.F_OK):
            yield folder
            pending += (f"{folder}/modules", f"{folder}/worktrees")
        elif os.access(folder, os.F_OK):
            pending += (each.path for each in entries(folder) if each.is_dir(follow_symlinks=False))


def is_husky_folder(path: str) -> bool:
    """husky's generated hooks only start the scripts of the same names one folder up."""
    return path.endswith("/_") and os.path.isdir(path)


class NamedPaths:
    """The paths that settings name or link to. They are found again when those files change."""

    def __init__(self, workspace: str) -> None:
        self._workspace = workspace
        self._asked: Mapping[str, str] | None = None
        self._stamps: dict[str, Stamp] = {}
        self._paths: tuple[str, ...] = ()
        # The `core.hooksPath` folders elsewhere that hold a hook, and the links in them.
        self.hooks: list[str] = []
        # Counts the times that they have been found.
        self.edition = 0

    def current(self, work_trees: Mapping[str, str], search_path: str) -> tuple[str, ...]:
        """`work_trees` gives, for each git folder, the folder that its hooks run in."""
        if self.are_stale() or work_trees != self._asked:
            self._asked, self._stamps, self.hooks = work_trees, {}, []
            found = [*self._users_host_files, *user_config_files()]
            for git_folder, top in work_trees.items():
                own = [f"{git_folder}/{name}" for name in GIT_CONFIG_FILES]
                found += self._linked_from(f"{git_folder}/hooks")
                found += self._named_in([*user_config_files(), *own], top, search_path)
            self._paths = tuple(dict.fromkeys(found))
            self.edition += 1
        return self._paths

    def are_stale(self) -> bool:
        return any(file_stamp(path) != stamp for path, stamp in self._stamps.items())

    @cached_property
    def _users_host_files(self) -> list[str]:
        home = os.path.expanduser("~")
        found = survey(f"{home}/{name}" for name in _USER_HOST_FILES)
        return [path for path in (*found.present, *found.absent) if within(path, self._workspace)]

    def _named_in(self, files: list[str], top: str, search_path: str) -> Iterator[str]:
        """An include counts whatever its condition, which may come true with the next checkout."""
        for file in files:
            self._stamps[file] = file_stamp(file)
            text = read_config(file)
            if not any(word in text.lower() for word in _PATH_WORDS):
                continue
            for key, value in parse_config(text, search_path):
                path = os.path.expanduser(value or "")
                if not path:
                    continue
                if key.startswith(("include.", "includeif.")) and key.endswith(".path"):
                    included = os.path.join(os.path.dirname(file), path)
                    yield included
                    if included not in files and len(files) < _MAX_INCLUDED_FILES:
                        files.append(included)
                elif key == "core.hookspath":
                    yield from self._hooks_in(os.path.join(top, path).rstrip("/"), top)
                elif key == "core.fsmonitor" and path.lower() not in _SWITCHES:
                    yield os.path.join(top, path)

    def _hooks_in(self, folder: str, top: str) -> Iterator[str]:
        if os.path.realpath(folder) in (top, self._workspace):
            # The whole work tree cannot be read-only.
            yield from (f"{folder}/{name}" for name in _HOOKS.split())
            return
        has_hook = any(os.access(f"{folder}/{name}", os.X_OK) for name in _HOOKS.split())
        if has_hook and not within(os.path.realpath(folder), self._workspace):
            self.hooks += (folder, *self._linked_from(folder))
        parent = os.path.dirname(folder)
        for each in (folder, parent) if is_husky_folder(folder) and parent != top else (folder,):
            yield each
            yield from self._linked_from(each)

    def _linked_from(self, folder: str) -> list[str]:
        """A hook is often a link to a script in the work tree."""
        self._stamps[folder] = file_stamp(folder)
        return [entry.path for entry in entries(folder) if entry.is_symlink()]
