"""One simple command, with its words expanded: what it would do, and how to start it.

The planner asks with globs as written. The interpreter asks again just before each start.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from ledger.config.boundary import Boundary, git_folders_at
from ledger.config.environment import Environment
from ledger.files import within
from ledger.format.bodies import Stage
from ledger.policy import builtins
from ledger.policy.paths import Paths, resolve, wipe
from ledger.policy.programs.archives import ARCHIVES
from ledger.policy.programs.find import Find, read_find
from ledger.policy.programs.git import read_git
from ledger.policy.programs.reads import ABOUT_ITSELF, READS, SELF_DESCRIBING
from ledger.policy.programs.rule import Argv, Effects, GitCall, guesses, project_code
from ledger.policy.programs.writes import CHANGES, check_not_wiping, launched, needs_network
from ledger.policy.programs.xargs import Xargs, read_xargs
from ledger.policy.wrappers import (
    SHELLS,
    WRAPPERS,
    InlineScript,
    inline_script,
    is_harmless,
    unwrap,
)
from ledger.sandbox.spawn import Redirect
from ledger.shell.ast import Redirection, Refused, Simple, quoted, too_large, unsupported
from ledger.shell.budget import COMMAND_STEPS, LOOKUP_STEPS, PATH_STEPS, Budget
from ledger.shell.state import Globber, Shell

MAX_WRAPPERS = 16
MAX_STAGE_PATHS = 256
RULES = {name: rule for rule in (*READS, *ARCHIVES, *CHANGES) for name in rule.programs.split()}
_OPERATORS = {"read": "<", "write": ">", "append": ">>"}
_PRINTERS = ("printenv", "env", "echo", "printf", "true", "false")
_INSTALLED_FOLDERS = ("/bin", "/usr/bin", "/usr/local/bin", "/opt/homebrew/bin")
_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2}


class ClassifiedStage(Struct):
    stage: Stage
    # Why it is more than a read.
    why: str = ""
    refusal: Refused | None = None
    # Where the plan expects it to run.
    cwd: str = ""


class Lookup(Struct, frozen=True):
    """`command -v` or `type`."""

    names: Argv
    in_words: bool


class Prefix(Struct, frozen=True):
    """A real wrapper, such as timeout. `argv[0]` is its program."""

    argv: Argv
    seconds: float | None


class ResolvedCommand(Struct):
    argv: Argv
    # The first is the command's own; wrappers, variables and redirections follow.
    findings: list[ClassifiedStage]
    variables: dict[str, str]
    prefixes: tuple[Prefix, ...] = ()
    redirects: Sequence[Redirect] = ()
    # Empty if it is ours to run, or was not found.
    program: str = ""
    ours: InlineScript | Xargs | Find | Lookup | None = None
    is_read: bool = False
    follows: Sequence[str] = ()
    git: GitCall | None = None
    virtualenv: str = ""

    @property
    def is_builtin(self) -> bool:
        return not self.argv or self.argv[0] in builtins.BUILTINS


class Classifier:
    def __init__(self, boundary: Boundary, environment: Environment) -> None:
        self.environment = environment
        self._read_folders = environment.read["PATH"].split(":")
        self.paths = Paths(boundary, environment.scratch, self._read_folders)
        self._git_folders = [str(folder) for folder in boundary.git_folders]
        self._system_programs: dict[str, str] = {}
        # By program: what `git_guard.PROBE` prints where the repository adds nothing.
        self.usual_git_probes: dict[str, bytes] = {}

    def simple(
        self, simple: Simple, shell: Shell, glob: Globber, *, expanded: bool
    ) -> ResolvedCommand:
        argv: Argv
        if simple.words[:1] == ["export"]:
            argv = tuple(map(shell.text, simple.words))
        else:
            argv = shell.fields(simple.words, glob)
        assigned = shell
        if simple.assignments:
            assigned = shell.copy() if argv else shell
            for name, word in simple.assignments:
                builtins.assign(assigned, name, assigned.text(word))
            if argv:
                assigned.exported |= {name for name, _ in simple.assignments}
        call = self.call(argv, assigned, expanded=expanded) if argv else ResolvedCommand((), [], {})
        if simple.redirections:
            call.redirects = self.redirects(simple.redirections, shell, glob, call.findings)
        return call

    def call(self, argv: Argv, shell: Shell, *, expanded: bool) -> ResolvedCommand:
        """`expanded` says that some arguments came from a glob, find or xargs."""
        call = ResolvedCommand(
            argv, [], shell.passed_on() if shell.variables else {}, virtualenv=shell.virtualenv
        )
        while (name := self._system_name(call.argv[0])) in WRAPPERS:
            if name == "command" and call.argv[1:2] in (("-v",), ("-V",)):
                break
            if not self._unwrap(call, name):
                break
        reading = self._read(call, name, shell)
        call.is_read = reading.kind in ("read", "long")
        if not call.is_builtin and (call.ours is None or isinstance(call.ours, Find)):
            reading = self._find_program(call, name, reading, shell)
        finding = self._finding(call.argv, reading, shell, call.program, expanded)
        call.findings.insert(0, finding)
        call.follows = reading.follows
        call.git = reading.git if call.is_read else None
        if finding.refusal is None:
            try:
                self._check_reach(call, name, shell, expanded)
            except Refused as refusal:
                call.findings[0] = refused(call.argv, refusal)
        if call.variables and call.program:
            call.findings.append(self._variables(call.variables, name in _PRINTERS))
        return call

    def redirects(
        self,
        written: list[Redirection],
        shell: Shell,
        glob: Globber,
        findings: list[ClassifiedStage],
    ) -> list[Redirect]:
        redirects = []
        for redirection in written:
            fd, action = redirection.fd, redirection.action
            if action == "data":
                text = shell.text(redirection.target)
                redirects.append(Redirect(fd, action, os.fsencode(text)))
                findings.append(
                    ClassifiedStage(Stage(argv=("<<", text), kind="read", rule="shell.input"))
                )
                continue
            targets = shell.fields([redirection.target], glob)
            if len(targets) != 1 or not targets[0]:
                raise unsupported("A redirection to no file, or to several,", "Name one file.")
            target = targets[0]
            if action == "duplicate" or (action != "read" and target in _STREAMS):
                redirects.append(Redirect(fd, "duplicate", _STREAMS.get(target) or int(target)))
                continue
            redirects.append(Redirect(fd, action, os.path.join(shell.cwd, target)))
            if target != "/dev/null":
                reading = Effects("write", "write.redirect", [(target, "output")])
                if action == "read":
                    if os.path.isdir(os.path.join(shell.cwd, target)):
                        # As /dev/stdin, a program could walk it unseen.
                        raise unsupported("Input from a folder", "Give `<` a file.")
                    reading = Effects("read", "shell.input", [(target, "read")])
                argv = ("2" * (fd == 2) + _OPERATORS[action], target)
                findings.append(self._finding(argv, reading, shell, "", False))
        return redirects

    def search_path(self, call: ResolvedCommand) -> str:
        """The PATH that project code would have in this call's place."""
        activated = f"{call.virtualenv}/bin:" if call.virtualenv else ""
        return call.variables.get("PATH") or activated + self.environment.project["PATH"]

    def search(self, name: str, call: ResolvedCommand, shell: Shell) -> str:
        """Where project code would find a program."""
        cwd, folders = shell.cwd, self.search_path(call).split(":")
        shell.work.spend(LOOKUP_STEPS * len(folders))
        for folder in [""] if "/" in name else folders:
            is_plain = folder[:1] == "/" and folder[-1] != "/"
            path = f"{folder}/{name}" if is_plain else os.path.join(cwd, folder, name)
            if _is_executable(path):
                return path
        return ""

    def system_program(self, name: str) -> str:
        """Where a read finds its program: never inside the workspace, even through a link."""
        if not (found := self._system_programs.get(name, "")):
            for folder in self._read_folders:
                path = f"{folder}/{name}"
                if _is_executable(path) and not within(resolve("/", path), self.paths.workspace):
                    self._system_programs[name] = path
                    return path
        return found

    def _is_installed(self, call: ResolvedCommand, shell: Shell) -> bool:
        """Not the project's own, nor a version manager's shim, which the project's files steer."""
        program = self.system_program(os.path.basename(call.argv[0]))
        is_plain = os.path.dirname(program) in _INSTALLED_FOLDERS
        is_plain &= resolve("/", program).startswith(("/bin/", "/usr/", "/opt/homebrew/"))
        return is_plain and self.search(call.argv[0], call, shell) == program

    def _system_name(self, word: str) -> str:
        """`ls` for `ls` and `/bin/ls`; empty for any other file of that name."""
        folder, slash, name = word.rpartition("/")
        if not slash:
            return word
        if folder in self._read_folders or folder in ("/bin", "/usr/bin"):
            return name
        return ""

    def _unwrap(self, call: ResolvedCommand, name: str) -> bool:
        if len(call.findings) >= MAX_WRAPPERS:
            raise too_large(f"The command has over {MAX_WRAPPERS} wrappers")
        if not (wrapped := unwrap(name, call.argv)):
            return False
        own = call.argv[: len(call.argv) - len(wrapped.inner)] or call.argv
        finding = ClassifiedStage(Stage(argv=own, kind="read", rule="wrapper"))
        if name == "env" and wrapped.prefix:
            # It would also remove the variables that keep a read harmless.
            stage = Stage(argv=own, kind="project", rule="wrapper")
            finding = ClassifiedStage(stage, "it removes variables; use NAME= to empty one")
        call.findings.append(finding)
        call.argv = wrapped.inner
        call.variables.update(wrapped.variables)
        if wrapped.prefix:
            program = self.system_program(name) or f"/usr/bin/{name}"
            call.prefixes += (Prefix((program, *wrapped.prefix[1:]), wrapped.seconds),)
        return True

    def _read(self, call: ResolvedCommand, name: str, shell: Shell) -> Effects:
        argv = call.argv
        if rule := RULES.get(name):
            if rule.kind == "read" and argv[1:] in ABOUT_ITSELF:
                return Effects("read", rule.id)
            return rule.read(argv, shell.cwd)
        if name == "git":
            return read_git(argv, shell.cwd)
        if name == "find":
            reading, call.ours = read_find(argv)
            return reading
        if call.is_builtin:
            folders = builtins.paths_read(shell, argv)
            return Effects("read", "shell.builtin", [(folder, "read") for folder in folders])
        if instead := builtins.REFUSED_BUILTINS.get(name):
            raise unsupported(f"The shell builtin `{name}`", instead)
        if name in SELF_DESCRIBING and argv[1:] in ABOUT_ITSELF and self._is_installed(call, shell):
            return Effects("read", "read.version")
        if name == "xargs":
            call.ours = read_xargs(argv)
        elif name in SHELLS:
            call.ours = inline_script(argv)
        elif name in ("type", "command"):
            names = tuple(word for word in argv[1:] if not word.startswith("-"))
            call.ours = Lookup(names, "-v" not in argv and "-p" not in argv and "-P" not in argv)
            return Effects("read", "read.which", [(n, "mention") for n in names if "/" in n])
        if call.ours:
            return Effects("read", "wrapper")
        name = os.path.basename(argv[0])
        if needs_network(name, argv):
            return Effects("network", "network.packages", guesses(argv, "guess"))
        return project_code(argv)

    def _find_program(
        self, call: ResolvedCommand, name: str, reading: Effects, shell: Shell
    ) -> Effects:
        word, cwd = call.argv[0], shell.cwd
        is_known = name in ("git", "find") or reading.rule == "read.version"
        if is_known or (name in RULES and reading.kind != "network"):
            call.program = self.system_program(name)
            if not call.variables.get("PATH") or self.search(word, call, shell) == call.program:
                return reading
        call.program = self.search(word, call, shell)
        if "/" in word:
            call.program = os.path.join(cwd, word)
        call.is_read, call.ours = False, None
        real = resolve("/", call.program, shell.work)
        for path in (word, real, launched(os.path.basename(word), call.argv)):
            plain = os.path.basename(path).lower()
            rule = RULES.get("mkfs" if plain.startswith("mkfs.") else plain)
            if rule and rule.kind == "never":
                return rule.read(call.argv, cwd)
        if reading.kind not in ("project", "network"):
            reading = project_code(call.argv)
        if not name and "/" in word:
            # Only its folder: a virtualenv's Python is a link to one outside.
            reading.paths.append((os.path.dirname(word) + "/", "mention"))
        return reading

    def _finding(
        self, argv: Argv, reading: Effects, shell: Shell, program: str, expanded: bool
    ) -> ClassifiedStage:
        paths: list[str] = []
        unread: list[int] = []
        refusal: Refused | None = None
        can_be_opened = True
        for text, access in reading.paths:
            shell.work.spend(PATH_STEPS + (len(shell.cwd) + len(text)) // 8)
            if (real := self.paths.locate(shell.cwd, text, access, shell.work)) is None:
                continue
            try:
                self.paths.check(text, real, access, named=not expanded)
            except Refused as fault:
                refusal = refusal or fault
                can_be_opened &= self.paths.could_open(text, real, access)
            else:
                if len(paths) >= MAX_STAGE_PATHS or self.paths.is_scratch(real):
                    continue
            if access not in ("read", "list", "send"):
                unread.append(len(paths))
            paths.append(real)
        stage = Stage(
            argv=argv,
            kind="never" if refusal else reading.kind,
            rule=refusal.code if refusal else reading.rule,
            program=program,
            paths=tuple(paths),
            unread=tuple(unread),
            kind_but_for_paths=reading.kind if refusal and can_be_opened else None,
        )
        return ClassifiedStage(stage, reading.why, refusal)

    def _check_reach(self, call: ResolvedCommand, name: str, shell: Shell, expanded: bool) -> None:
        """What no single path shows."""
        workspace, cwd = self.paths.workspace, shell.cwd
        if name == "rm":
            check_not_wiping(workspace, cwd, call.argv, expanded=expanded)
        elif isinstance(find := call.ours, Find):
            removes = any(os.path.basename(action.argv[0]) == "rm" for action in find.actions)
            if removes and any(resolve(cwd, start) == workspace for start in find.sweeps):
                raise wipe()
        elif call.git:
            self._check_repositories(resolve(cwd, call.git.folder), shell.work)

    def _check_repositories(self, folder: str, work: Budget) -> None:
        """No repository that git might find on its way up from `folder` may lead outside."""
        while folder not in (self.paths.workspace, "/"):
            work.spend(2 * COMMAND_STEPS + len(folder))
            for found in (*git_folders_at(Path(folder, ".git")), *git_folders_at(Path(folder))):
                for real in (resolve("/", f"{found}/{part}", work) for part in ("", "objects")):
                    is_ours = any(within(real, own) for own in self._git_folders)
                    if not (is_ours or self.paths.may_read(real)):
                        raise self.paths.outside(f"{folder}/.git")
            folder = os.path.dirname(folder)

    def _variables(self, variables: dict[str, str], only_printed: bool) -> ClassifiedStage:
        argv = tuple(f"{name}={value}" for name, value in variables.items())
        for name, value in variables.items():
            if not is_harmless(name, value, only_printed=only_printed):
                stage = Stage(argv=argv, kind="project", rule="shell.variables")
                return ClassifiedStage(
                    stage, f"{quoted(name)} may change what a program loads or runs"
                )
        return ClassifiedStage(Stage(argv=argv, kind="read", rule="shell.variables"))


def refused(argv: Argv, refusal: Refused) -> ClassifiedStage:
    return ClassifiedStage(Stage(argv=argv, kind="never", rule=refusal.code), refusal=refusal)


def child_shell(shell: Shell, call: ResolvedCommand) -> Shell:
    """What a program that `call` starts inherits."""
    child = Shell(
        shell.cwd,
        shell.environment,
        dict(call.variables),
        frozenset(call.variables),
        virtualenv=shell.virtualenv,
        work=shell.work,
    )
    if isinstance(call.ours, InlineScript):
        child.arguments, child.options = call.ours.arguments, call.ours.options
    return child


def _is_executable(path: str) -> bool:
    return os.access(path, os.X_OK) and os.path.isfile(path)
