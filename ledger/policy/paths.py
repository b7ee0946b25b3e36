"""Where a path really leads, and whether a command may go there."""

import errno
import os
import re
from collections.abc import Callable, Sequence
from typing import Literal

from ledger.config.boundary import Boundary
from ledger.config.environment import TMP, Environment
from ledger.config.protected import GIT_FILES, Survey, survey
from ledger.config.secret_files import is_private_key
from ledger.files import entries, is_real_folder, within
from ledger.sandbox.spec import SYSTEM
from ledger.shell.ast import Refused, quoted
from ledger.shell.budget import LOOKUP_STEPS, Budget

# read: its contents. list: its name and metadata. output: written through any link.
# change: its mode, or all below it. replace: a new entry takes its place. remove: it goes.
# guess: an argument of a program that we do not know, which may be a path that it changes.
# send: a guess that may go to the network. mention: a guess that is left as it is.
Access = Literal[
    "read", "list", "output", "change", "replace", "remove", "guess", "send", "mention"
]
READS_CONTENT = ("read", "send")
_GUESSES = ("guess", "send", "mention")
MAX_LINKS = 64
MAX_PATH_CHARACTERS = 4096
_NOWHERE = "/dev/unresolvable"
OUTPUT_STREAMS = ("/dev/null", "/dev/stdout", "/dev/stderr", "/dev/fd/1", "/dev/fd/2")
_INPUT_STREAMS = (
    "/dev/null",
    "/dev/stdin",
    "/dev/fd/0",
    "/dev/zero",
    "/dev/random",
    "/dev/urandom",
)
_MACHINE_FACTS = (
    *("/etc/os-release", "/proc/cpuinfo", "/proc/meminfo", "/proc/loadavg", "/proc/version"),
)
_SYSTEM_TEMP = re.compile(r"(/private)?(/var)?/tmp(?=/|\Z)")
_GIT_FILE = rf"/(hooks/|({'|'.join(map(re.escape, GIT_FILES))})\Z)"
_OWN_GIT_FILE = re.compile(r"/\.git" + _GIT_FILE)
_ANY_GIT_FILE = re.compile(_GIT_FILE)
_INNER_GIT_FOLDER = re.compile(r"/\.git/(modules|worktrees)/.", re.S)


def resolve(
    cwd: str, path: str, budget: Budget | None = None, stored: Callable[[str], str] = str
) -> str:
    """Like `realpath` from a resolved `cwd`, but it stops in /proc and /dev, where a link means
    something else to the command than to us. `stored` says where a command's path is for us."""
    if len(path) > MAX_PATH_CHARACTERS:
        return _NOWHERE
    current = "" if path.startswith("/") or cwd == "/" else cwd
    names = path.split("/")[::-1]
    links = 0
    while names:
        name = names.pop()
        if name == "..":
            current = current.rpartition("/")[0]
        elif name and name != ".":
            parent, current = current, f"{current}/{name}"
            if not parent and name in ("proc", "dev") and names[-1:] != ["shm"]:
                return _NOWHERE if ".." in names else "/".join([current, *reversed(names)])
            if budget:
                budget.spend(LOOKUP_STEPS + (len(current) + len(names)) // 16)
            try:
                target = os.readlink(stored(current))
            except OSError as error:
                # The kernel can follow links to a place too deep for us to name.
                if error.errno == errno.ENAMETOOLONG and len(os.fsencode(name)) <= 255:
                    return _NOWHERE
                if error.errno != errno.EINVAL and ".." not in names:
                    return stored(
                        "/".join([current, *(n for n in reversed(names) if n and n != ".")])
                    )
                continue
            if (links := links + 1) > MAX_LINKS:
                return _NOWHERE
            current = "" if target.startswith("/") else parent
            names += target.split("/")[::-1]
    return stored(current or "/")


class Paths:
    def __init__(
        self, boundary: Boundary, environment: Environment, programs: Sequence[str]
    ) -> None:
        self.workspace = str(boundary.workspace)
        self.is_secret = boundary.is_secret
        self._boundary = boundary
        self._search_path = ":".join(programs)
        self._scratch, self._kept_in_tmp = environment.scratch, environment.kept_in_tmp
        self._writable = (self._scratch, *map(str, boundary.writable))
        self._readable = (*self._writable, *map(str, boundary.readable))
        # Below the full level nothing else would keep a recursive read from our own files.
        shown = (*(f for f in SYSTEM if not within(f, "/etc")), *environment.shown)
        self._shown = tuple(
            f"{f}/" for f in shown if not any(within(o, f) for o in boundary.own_files)
        )
        self._program_folders = frozenset(programs)
        self._guarded: list[tuple[str, str]] | None = None
        self._found: tuple[int, Survey, list[tuple[str, str]]] | None = None

    def look_again(self) -> None:
        """Protected files come, go and become links, so each plan and start looks afresh."""
        self._guarded = None

    def resolve(self, cwd: str, path: str, budget: Budget | None = None) -> str:
        """Where a command's path leads on this machine, given that its /tmp may be $TMPDIR."""
        return resolve(cwd, path, budget, self.stored)

    def stored(self, path: str) -> str:
        kept = self._kept_in_tmp
        if kept is None or not within(path, TMP) or "/".join(path.split("/", 3)[:3]) in kept:
            return path
        return self._scratch + path[len(TMP) :]

    def may_read(self, real: str) -> bool:
        return self.is_granted(real) or self._is_shown(real)

    def is_granted(self, real: str) -> bool:
        """Whether the settings or the operator's policy open it, and not the sandbox by itself."""
        return within(real, self.workspace) or any(within(real, f) for f in self._readable)

    def is_installed(self, real: str) -> bool:
        """Whether it belongs to the system or a toolchain, where no command can change it."""
        return self._is_shown(real) and not self.is_granted(real)

    def _is_shown(self, real: str) -> bool:
        """An `etc` folder holds a machine's own settings, and at times its passwords."""
        folder = f"{real}/"
        below = (folder[len(top) - 1 :] for top in self._shown if folder.startswith(top))
        is_settings = any(rest.startswith(("/etc/", "/local/etc/")) for rest in below)
        return real in _MACHINE_FACTS or (folder.startswith(self._shown) and not is_settings)

    def is_scratch(self, real: str) -> bool:
        return within(real, self._scratch)

    def locate(self, cwd: str, text: str, access: Access, budget: Budget) -> str | None:
        """The resolved path that `text` touches; None for a stream, or a guess that is no path."""
        if text.startswith("/dev/"):
            if text in _INPUT_STREAMS and access in ("read", "list", *_GUESSES):
                return None
            if text in OUTPUT_STREAMS and access in ("output", *_GUESSES):
                return None
        folder, slash, name = text.rpartition("/")
        if access == "remove" and name not in ("", ".", ".."):
            return os.path.join(self.resolve(cwd, folder + slash, budget), name)
        real = self.resolve(cwd, text, budget)
        if (
            access == "list"
            and "python" in real
            and _is_interpreter_link(os.path.join(cwd, text), real)
        ):
            return os.path.join(self.resolve(cwd, folder + slash, budget), name)
        if access not in _GUESSES:
            return real
        if not within(real, self.workspace) and folder in self._program_folders:
            return None
        # `/api/v1` is a route or a pattern; `/tmp/new` and `../new` are paths.
        parent = os.path.dirname(real)
        is_new_path = slash and os.path.isdir(parent) and (parent != "/" or text[0] != "/")
        return real if is_new_path or _exists(real) else None

    def check(self, text: str, real: str, access: Access) -> None:
        writes = access in ("output", "change", "replace", "remove")
        if not within(real, self.workspace) and not (
            any(within(real, f) for f in self._writable) if writes else self.may_read(real)
        ):
            key = "`writable`" if writes else "`readable`"
            raise self.outside(text, "`readable` or `writable`" if access == "guess" else key)
        # A link can have a secret file's name, or lead to one.
        spellings = (real,) if real.endswith("/" + text) else (real, text)
        if access in READS_CONTENT and (
            is_private_key(real) or any(map(self.is_secret, spellings))
        ):
            raise Refused(
                "secret_file",
                f"{quoted(text)} is a secret file, which a command may not read. Leave it out, "
                "or read its template, such as .env.example.",
            )
        if access == "remove" and within(self.workspace, real):
            raise wipe()
        if access not in ("read", "list", "mention") and self._is_protected(real, access):
            raise protected(quoted(text))

    def could_open(self, text: str, real: str, access: Access) -> bool:
        """Whether a refused path's fate rests on `real` and the operator's policy alone."""
        secret_by_other_means = (
            self.is_secret(text) or is_private_key(real)
        ) and not self.is_secret(real)
        is_read = access in ("read", "list", *_GUESSES) and not self._is_protected(real, access)
        return is_read and not secret_by_other_means

    def outside(self, text: str, key: str = "`readable`") -> Refused:
        is_ours = within(text, self.workspace) or within(text, os.path.dirname(self._scratch))
        in_temp = None if is_ours else _SYSTEM_TEMP.match(text)
        scratch = quoted("$TMPDIR" + (text[in_temp.end() :] if in_temp else ""))
        return Refused(
            "outside_workspace",
            f"{quoted(text)} leads outside the workspace ({self.workspace}). Use a path inside "
            f"it, or {scratch} for scratch files; quote it if it is a pattern. "
            f"The operator can list more {key} paths in policy.toml.",
        )

    def _is_protected(self, real: str, access: Access) -> bool:
        # Compared in lower case, as macOS compares names.
        lowered = real.lower()
        # A file named .git would point git at any repository on the machine.
        plants_git = lowered.endswith("/.git") and access in ("output", "replace")
        if plants_git or _OWN_GIT_FILE.search(lowered):
            return True
        inner = _INNER_GIT_FOLDER.search(lowered)
        if inner and _ANY_GIT_FILE.search(lowered, inner.end()):
            return True
        guarded, folder = self._guarded_now(), lowered + "/"
        if access in _GUESSES:
            # A program is often given a script from a protected folder, only to run it.
            return any(folder == path for path, _ in guarded) and not os.path.isdir(real)
        takes_contents = access in ("replace", "change", "remove")
        for path, listed in guarded:
            holds_it = takes_contents and path.startswith(folder)
            if folder.startswith(path) or (holds_it and (access == "replace" or _exists(listed))):
                return True
        return False

    def copy_meets_protected(self, source: str, target: str) -> bool:
        """Whether copying the folder `source` onto `target` could change a protected path."""
        folder = f"{target.lower()}/"
        return any(
            _has_entry_for(source, listed[len(target) + 1 :])
            for path, listed in self._guarded_now()
            if path.startswith(folder)
        )

    def _guarded_now(self) -> list[tuple[str, str]]:
        if (guarded := self._guarded) is None:
            guarded = self._guarded = self._find_guarded()
        return guarded

    def _find_guarded(self) -> list[tuple[str, str]]:
        """Each protected path as listed and as resolved: in lower case, and as it is."""
        named = self._boundary.named
        if self._found:
            edition, found, guarded = self._found
            if edition == named.edition and found.is_current() and not named.are_stale():
                return guarded
        listed = self._boundary.protected_now(self._search_path)
        found = survey(listed)
        paths = dict.fromkeys((*listed, *found.present, *found.absent))
        guarded = [(path.lower() + "/", path) for path in paths]
        self._found = named.edition, found, guarded
        return guarded

    def check_links_below(self, root: str, stopped: Callable[[], bool]) -> None:
        """Refuse a tree in which a program that follows links would leave the workspace."""
        pending, seen = [root], {root}
        while pending and not stopped():
            folder = pending.pop()
            for entry in entries(folder):
                real = entry.path
                if entry.is_symlink():
                    real = self.resolve(folder, entry.name)
                    if not self.may_read(real) and not _is_interpreter_link(entry.path, real):
                        raise Refused(
                            "outside_workspace",
                            f"The link {quoted(entry.path)} leads outside the workspace. Use a "
                            "form that does not follow links: `grep -r`, `diff --no-dereference`, "
                            "or the same command without -L.",
                        )
                if real not in seen and os.path.isdir(real):
                    seen.add(real)
                    pending.append(real)


def _exists(path: str) -> bool:
    """`lexists` without the cost of an exception."""
    return os.access(path, os.F_OK, follow_symlinks=False)


def _has_entry_for(folder: str, path: str) -> bool:
    """Whether `path` exists below `folder`, or a file or link stands on the way to it."""
    for name in path.split("/"):
        if not is_real_folder(folder := f"{folder}/{name}"):
            return _exists(folder)
    return True


def _is_interpreter_link(link: str, real: str) -> bool:
    """Every virtualenv links to its Python, which holds nothing private."""
    return (
        re.fullmatch(r"python[\d.]*", os.path.basename(real)) is not None
        and os.path.isfile(real)
        and os.path.isfile(os.path.join(os.path.dirname(link), "../pyvenv.cfg"))
    )


def wipe() -> Refused:
    return Refused("wipes_workspace", "This would wipe the workspace. Name what should go.")


def protected(what: str) -> Refused:
    return Refused(
        "protected_path",
        f"{what} is, or holds, configuration that only the operator may change: git's hooks and "
        "config, a host's MCP settings, or term-mcp's own. Ask the operator to change it.",
    )
