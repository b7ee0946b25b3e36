"""What a host's own tools may not do. All else is left to the host's prompts."""

import os
import re
import sys
import unicodedata
from collections.abc import Iterable, Mapping
from functools import cached_property
from urllib.parse import unquote

from ledger.config.boundary import Boundary
from ledger.config.policy_file import load_operator_policy
from ledger.config.protected import HOST_FILES, survey
from ledger.config.secret_files import is_private_key
from ledger.config.settings import ADMINISTRATOR_FILE, Settings
from ledger.config.source_tree import may_be_source, source_folders
from ledger.errors import Refusal
from ledger.files import within
from ledger.policy.paths import resolve
from ledger.redaction.rules import MARKER
from ledger.text import visible
from transport.hosts.hooks.payload import ToolUse
from transport.hosts.known import HOSTS, Host
from transport.hosts.project import check_project

# A search of more than this is left to a sandboxed command, which needs no look beforehand.
MAX_SEARCHED_ENTRIES = 500
_USE_A_COMMAND = "Search with terminal_run (grep -rn, rg or git grep), which hides secret files."
_NARROW_IT = "Search a smaller folder or one file."
# Markdown in these folders of a host can set hooks, grant tools or run a shell.
_DEFINITIONS = re.compile(r"(agent|command|extension|hook|mode|skill|(installed-)?plugin)s?/")
_CREDENTIALS = re.compile("|".join(f"{h.credentials}$" for h in HOSTS.values() if h.credentials))
_OUR_CODE = os.path.realpath(f"{__file__}/../../../..")


class ToolGuard:
    """Paths are compared without regard to case, as macOS compares names."""

    def __init__(self, settings: Settings, environ: Mapping[str, str]) -> None:
        self._settings, self._environ = settings, environ
        self._workspace = str(settings.workspace_root)

    def check(self, use: ToolUse) -> None:
        """Raises a Problem that tells the model why not, and what to do instead."""
        if use.kind == "shell":
            raise Refusal("own_shell", f"{use.tool} runs code off the record. Use terminal_run.")
        if use.kind == "edit":
            if self._settings.approval_mode == "inspect":
                raise Refusal(
                    "inspect_mode",
                    "Inspect mode allows no edit. The user can run `term-mcp connect` again with "
                    "--mode confirm.",
                )
            check_project(self._settings)
        for text in use.paths:
            # A host may follow links before `..` or after, and read a path as a URL or a mention.
            for named in self._readings(use, text):
                for path in {os.path.normpath(named), resolve("/", named)}:
                    self._check_path(use, text, path)
            is_found = os.path.isabs(text) or os.path.exists(self._at(use, text))
            if use.needs_file and not is_found:
                # Gemini CLI would search the project for a file of that name.
                raise _refused(text, "is not there. Give the file's absolute path.")

    def edited_paths(self, use: ToolUse) -> tuple[str, ...]:
        """Every path that the edit may write."""
        named = (each for text in use.paths for each in self._readings(use, text))
        found: set[str] = set()
        for path in named:
            # A host may write through a link, or replace it.
            folder, name = os.path.split(os.path.normpath(path))
            found |= {resolve("/", path), os.path.join(resolve("/", folder), name)}
        return tuple(sorted(found))

    def _readings(self, use: ToolUse, text: str) -> set[str]:
        if "\0" in unquote(text):
            raise _refused(text, "holds a NUL, which no path can.")
        bare = text.strip().removeprefix("@").removeprefix("file://")
        forms = {text, bare}
        if text.startswith(("@/", "@\\")):
            # Gemini CLI takes this from the project's folder.
            forms.add(text[1:].lstrip("/\\"))
        forms |= set(map(unquote, forms))
        return {self._at(use, form) for form in forms | set(map(os.path.expanduser, forms))}

    def _at(self, use: ToolUse, path: str) -> str:
        return os.path.join(self._workspace, use.cwd, path)

    def _check_path(self, use: ToolUse, text: str, path: str) -> None:
        if within(path, "/proc") or (within(path, "/dev") and not within(path, "/dev/shm")):
            raise _refused(text, "is a process or a device, not a file.")
        if _is_under(path, [self._settings.term_mcp_home]):
            raise _refused(text, "is in term-mcp's own folder, with its ledger, keys and policy.")
        if self._is_secret(path):
            raise _refused(
                text, "is a secret file. Ask the user, or use its template, such as .env.example."
            )
        if self._is_hosts_own(path, is_edit=use.kind == "edit"):
            raise _refused(text, "holds a host's own settings or credentials. Ask the user.")
        if use.kind == "edit" and self._is_protected(path):
            raise _refused(
                text,
                "is protected: only the user may change git's own files, a host's settings and "
                "hooks, and term-mcp with its policy.",
            )
        if use.kind == "search":
            self._check_contents(text, path)
        if use.kind == "edit" and MARKER.decode() in use.whole_text:
            self._check_marks(text, path, use.whole_text)

    def _check_marks(self, text: str, path: str, whole_text: str) -> None:
        """An agent that read the file through us has a mark where each secret value is."""
        from ledger.engine.mark_guard import lines_lost_by_replacing
        from ledger.redaction.redactor import Redactor

        redactor = Redactor.for_workspace(self._settings, ())
        if lines := lines_lost_by_replacing(path, whole_text, redactor):
            raise _refused(
                text,
                f"has a real value in line {lines[0]}, where this would write {MARKER.decode()}. "
                "Edit the other lines, and leave that one as it is.",
            )

    def _check_contents(self, text: str, top: str) -> None:
        """A search prints lines of any file below `top`, and no host says beforehand which."""
        # Commands reach little outside the workspace.
        advice = _USE_A_COMMAND if within(top, self._workspace) or text == "/" else _NARROW_IT
        if (files := _searched_files(top)) is None:
            raise _refused(text, f"is too large to check for secret files. {advice}")
        for file in files:
            is_ours = _is_under(file, [self._settings.term_mcp_home])
            if is_ours or self._is_secret(file) or self._is_hosts_own(file, is_edit=False):
                raise _refused(text, f"holds the secret file {os.path.basename(file)}. {advice}")

    def _is_secret(self, path: str) -> bool:
        return any(map(self._boundary.is_secret, {path, _folded(path)})) or is_private_key(path)

    def _is_hosts_own(self, path: str, *, is_edit: bool) -> bool:
        """Agents keep plans and notes in a host's folder, and read skills from folders within."""
        if (folded := _folded(path)) in self._hosts_files or _CREDENTIALS.search(folded):
            return True
        if not (found := self._in_hosts_folder(path)):
            return False
        host, name = found
        if not is_edit:
            return "/" not in name and not name.endswith(".md") and not os.path.isdir(path)
        is_note = name.endswith(".md") and not _DEFINITIONS.match(name)
        return not (is_note or (host.scratch and re.fullmatch(host.scratch, name)))

    def _in_hosts_folder(self, path: str) -> tuple[Host, str] | None:
        """The host, and the path from its folder. A work tree that it keeps there is exempt."""
        folded = _folded(path)
        for folder, host in self._hosts_folders.items():
            if within(folded, folder):
                is_work_tree = _folded(self._workspace).startswith(f"{folder}/")
                if not (is_work_tree and within(path, self._workspace)):
                    return host, folded[len(folder) + 1 :]
        return None

    def _is_protected(self, path: str) -> bool:
        if found := self._in_hosts_folder(path):
            # The name of the host's folder itself does not count, or no plan could be written.
            names = f"/{found[1]}"
        else:
            inside = within(path, self._workspace)
            names = _folded(path.removeprefix(self._workspace) if inside else path)
        # A host that is started in another folder obeys the same names there.
        if any(f"/{name}/" in f"{names}/" for name in (".git", *HOST_FILES)):
            return True
        return _is_under(path, self._protected)

    @cached_property
    def _boundary(self) -> Boundary:
        return Boundary(self._settings, load_operator_policy(self._settings))

    @cached_property
    def _protected(self) -> list[str]:
        listed = self._boundary.protected_now(os.environ.get("PATH", os.defpath))
        managed = (os.path.dirname(f.names[0]) for host in HOSTS.values() for f in host.managed)
        ours = (os.path.abspath(sys.argv[0]), sys.prefix, _OUR_CODE)
        # Whoever works on term-mcp, or installs it in the project, has chosen to let it be edited.
        elsewhere = (
            p for p in ours if not within(p, self._workspace) and not within(self._workspace, p)
        )
        return _with_real_paths([*listed, *managed, *elsewhere, str(ADMINISTRATOR_FILE.parent)])

    @cached_property
    def _hosts_folders(self) -> dict[str, Host]:
        return {
            _folded(folder): host
            for host in HOSTS.values()
            for folder in _with_real_paths([str(host.own_folder(self._environ))])
        }

    @cached_property
    def _hosts_files(self) -> set[str]:
        files = (host.path_of(f, self._environ) for host in HOSTS.values() for f in host.files)
        return set(map(_folded, _with_real_paths(map(str, files))))


def _searched_files(top: str) -> list[str] | None:
    """None if there are too many. As for commands, other people's code is passed over."""
    files: list[str] = []
    folders = 0
    for folder in source_folders(top, may_be_source):
        listed = folder.files(MAX_SEARCHED_ENTRIES + 1)
        files += (file.path for file in listed)
        # Some search tools read a link's target.
        files += (resolve("/", file.path) for file in listed if file.is_symlink())
        folders += len(folder.subfolders)
        if folders + len(files) > MAX_SEARCHED_ENTRIES:
            return None
    return files


def _with_real_paths(paths: Iterable[str]) -> list[str]:
    found = survey(listed := list(paths))
    return [*listed, *found.present, *found.absent]


def _is_under(path: str, folders: Iterable[object]) -> bool:
    folded = _folded(path)
    return any(within(folded, _folded(str(folder))) for folder in folders)


def _folded(path: str) -> str:
    return unicodedata.normalize("NFC", path.casefold())


def _refused(text: str, why: str) -> Refusal:
    return Refusal("guarded_path", f"`{visible(text[:300])}` {why}")
