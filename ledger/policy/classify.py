"""Puts one program with its arguments, or one redirection, in a class.

The program's rule says what the arguments mean. Each path among them is then followed to where it
leads, and one that is out of bounds puts the stage in the never class. A `cwd` of None means that
the folder is computed, so that only the sandbox can confine a relative path.
"""

import os
import re
from pathlib import Path

from msgspec import Struct

from ledger.config.boundary import Boundary, git_folders_at
from ledger.config.environment import Environment
from ledger.files import is_real_folder, within
from ledger.format.bodies import Stage
from ledger.policy.paths import OUTPUT_STREAMS, READS_CONTENT, Access, Paths, resolve
from ledger.policy.programs import virtualenv
from ledger.policy.programs.archives import ARCHIVES
from ledger.policy.programs.find import read_find
from ledger.policy.programs.git import read_git
from ledger.policy.programs.reads import ABOUT_ITSELF, READS, SELF_DESCRIBING
from ledger.policy.programs.rule import Argv, Effects, guesses, project_code
from ledger.policy.programs.writes import CHANGES, check_not_wiping, launched, needs_network
from ledger.shell.ast import UNKNOWN, Redirection, Refused
from ledger.shell.budget import COMMAND_STEPS, LOOKUP_STEPS, PATH_STEPS, Budget

MAX_STAGE_PATHS = 256
RULES = {name: rule for rule in (*READS, *ARCHIVES, *CHANGES) for name in rule.programs.split()}
_OPERATORS = {"read": "<", "write": ">", "append": ">>", "duplicate": ">&"}
_INSTALLED_FOLDERS = ("/bin", "/usr/bin", "/usr/local/bin", "/opt/homebrew/bin")


class ClassifiedStage(Struct):
    """A stage as it is recorded, with what is needed to explain it and to start it."""

    stage: Stage
    effects: Effects
    refusal: Refused | None = None
    # Policy could not see every file that it names, or every option.
    is_open: bool = False


class Classifier:
    def __init__(self, boundary: Boundary, environment: Environment) -> None:
        self.environment = environment
        self._read_folders = environment.read["PATH"].split(":")
        self.paths = Paths(boundary, environment, self._read_folders)
        self._git_folders = [str(folder) for folder in boundary.git_folders]
        self._system_programs: dict[str, str] = {}
        # Names under which bash would find a program that a command can change.
        self.shadowed: set[str] = set()

    def command(
        self, argv: Argv, cwd: str | None, budget: Budget, *, expanded: bool = False
    ) -> ClassifiedStage:
        """`expanded` says that some arguments are the names that a glob found."""
        name, folder = self.system_name(argv[0]), cwd or self.paths.workspace
        try:
            effects = self._effects(name, argv, folder, budget)
            if name == "rm" and cwd:
                check_not_wiping(self.paths.workspace, cwd, argv, expanded=expanded)
            elif name == "cp":
                effects.paths += (self._copy_target(*pair, cwd, budget) for pair in effects.copies)
            elif (
                cwd and effects.git and effects.kind == "read" and UNKNOWN not in effects.git.folder
            ):
                self._check_repositories(self.paths.resolve(folder, effects.git.folder), budget)
        except Refused as refusal:
            if refusal.code == "too_large":
                raise
            if name != "git" or UNKNOWN not in "".join(argv[:3]):
                return refused(argv, refusal)
            effects = project_code(argv, "what it does is computed")
        is_known = name in ("git", "find") or effects.rule == "read.version"
        if effects.replacement:
            program = effects.replacement[0]
        elif is_known or (name in RULES and effects.kind != "network"):
            program = self.system_program(name)
        else:
            program = self.project_program(argv[0], folder, budget)
            real = resolve("/", program, budget)
            for path in (argv[0], real, launched(os.path.basename(argv[0]), argv)):
                base = os.path.basename(path).lower()
                rule = RULES.get("mkfs" if base.startswith("mkfs.") else base)
                if rule and rule.kind == "never":
                    effects = rule.read(argv, folder)
            if not name and effects.kind != "never":
                # Only its folder is judged, since a virtualenv's Python is a link to one outside.
                effects.paths.append((os.path.dirname(argv[0]) + "/", "mention"))
        return self.stage(argv, effects, cwd, budget, program)

    def redirection(
        self, redirection: Redirection, cwd: str | None, budget: Budget
    ) -> ClassifiedStage | None:
        action, target = redirection.action, redirection.target
        if action == "data":
            return self.stage(("<<", target.shown), Effects("read", "shell.input"), cwd, budget)
        if target.text in (("1", "2", "-") if action == "duplicate" else OUTPUT_STREAMS):
            return None
        effects = Effects("write", "write.redirect", [(target.text, "output")])
        if action == "duplicate":
            effects = Effects("read", "shell.input")
        elif action == "read":
            effects = Effects("read", "shell.input", [(target.text, "read")])
            if cwd and os.path.isdir(self.paths.stored(os.path.join(cwd, target.text))):
                effects.kind, effects.why = "project", "a program could walk the folder unseen"
        argv = ("2" * (redirection.fd == 2) + _OPERATORS[action], target.shown)
        found = self.stage(argv, effects, cwd, budget)
        # Once an input file stands in for the output, writing to /dev/stdout would change it.
        found.is_open |= target.globs or (effects.kind == "read" and redirection.fd != 0)
        return found

    def stage(
        self,
        argv: Argv,
        effects: Effects,
        cwd: str | None,
        budget: Budget,
        program: str = "",
    ) -> ClassifiedStage:
        """Judge the paths in `effects`."""
        paths: list[str] = []
        unread: list[int] = []
        refusal: Refused | None = None
        can_be_opened, is_open = True, False
        for text, access in effects.paths:
            budget.spend(PATH_STEPS + (len(cwd or "") + len(text)) // 8)
            if UNKNOWN in text:
                # Only the folder before the first computed part is known.
                is_open = True
                text, access = re.sub(r"(^/)?[^/]*\0.*", "", text, flags=re.S), "mention"
            if cwd is None and not text.startswith("/"):
                is_open = True
                continue
            if (real := self.paths.locate(cwd or "/", text, access, budget)) is None:
                continue
            try:
                self.paths.check(text, real, access)
            except Refused as fault:
                refusal = refusal or fault
                can_be_opened &= self.paths.could_open(text, real, access)
            else:
                # A replay of policy could not tell that these were allowed.
                is_incidental = self.paths.is_scratch(real) or not self.paths.is_granted(real)
                if not text or len(paths) >= MAX_STAGE_PATHS or is_incidental:
                    continue
            # What a write merely lists must not pass for a file that it changes.
            if access not in READS_CONTENT and (access, effects.kind) != ("list", "write"):
                unread.append(len(paths))
            paths.append(real)
        stage = Stage(
            argv=argv,
            kind="never" if refusal else effects.kind,
            rule=refusal.code if refusal else effects.rule,
            program=program,
            paths=tuple(paths),
            unread=tuple(unread),
            kind_but_for_paths=effects.kind if refusal and can_be_opened else None,
        )
        return ClassifiedStage(stage, effects, refusal, is_open)

    def project_program(self, name: str, cwd: str, budget: Budget) -> str:
        """Where project code finds a program."""
        if "/" in name:
            return os.path.join(cwd, name)
        folders = self.environment.project["PATH"].split(":")
        budget.spend(LOOKUP_STEPS * len(folders))
        return next(filter(_is_executable, (f"{f.rstrip('/')}/{name}" for f in folders)), "")

    def system_program(self, name: str) -> str:
        """Where a read finds its program: never where a command can write, even through a link."""
        if not (found := self._system_programs.get(name, "")):
            for folder in self._read_folders:
                if not _is_executable(path := f"{folder}/{name}"):
                    continue
                if not self.environment.is_writable(path):
                    self._system_programs[name] = path
                    return path
                self.shadowed.add(name)
        return found

    def system_name(self, word: str) -> str:
        """`ls` for `ls` and `/bin/ls`; empty for any other file of that name."""
        folder, slash, name = word.rpartition("/")
        is_system = not slash or folder in self._read_folders or folder in ("/bin", "/usr/bin")
        return name if is_system else ""

    def _effects(self, name: str, argv: Argv, cwd: str, budget: Budget) -> Effects:
        if rule := RULES.get(name):
            if rule.kind in ("read", "network") and argv[1:] in ABOUT_ITSELF:
                return Effects("read", rule.id) if rule.kind == "read" else project_code(argv)
            return rule.read(argv, cwd)
        if name == "git":
            return read_git(argv, cwd)
        if name == "find":
            return read_find(argv)
        if virtualenv.PROGRAMS.fullmatch(os.path.basename(argv[0])) and UNKNOWN not in "".join(
            argv
        ):
            program = self.project_program(argv[0], cwd, budget)
            effects = virtualenv.read_virtualenv(program, argv, self.paths.is_installed)
            if effects and self.paths.may_read(os.path.realpath(os.path.dirname(program))):
                return effects
        if name in SELF_DESCRIBING and argv[1:] in ABOUT_ITSELF:
            # The project's own files steer its virtualenv, and a version manager's shim too.
            program = self.system_program(name)
            if (
                os.path.dirname(program) in _INSTALLED_FOLDERS
                and resolve("/", program).startswith(("/bin/", "/usr/", "/opt/homebrew/"))
                and self.project_program(argv[0], cwd, budget) == program
            ):
                return Effects("read", "read.version")
        if needs_network(os.path.basename(argv[0]), argv):
            return Effects("network", "network.packages", guesses(argv, "guess"))
        return project_code(argv)

    def _copy_target(
        self, source: str, target: str, cwd: str | None, budget: Budget
    ) -> tuple[str, Access]:
        """A copied folder is merged into its target, so only what it holds is replaced there."""
        if cwd and UNKNOWN not in source + target and "*" not in source:
            folder, onto = (self.paths.resolve(cwd, each, budget) for each in (source, target))
            is_link = os.path.islink(self.paths.stored(os.path.join(cwd, source)))
            is_merged = is_real_folder(folder) and not is_link and self.paths.may_read(folder)
            if is_merged and not self.paths.copy_meets_protected(folder, onto):
                return target, "output"
        return target, "replace"

    def _check_repositories(self, folder: str, budget: Budget) -> None:
        """No repository that git might find on its way up from `folder` may lead outside."""
        while folder not in (self.paths.workspace, "/"):
            budget.spend(2 * COMMAND_STEPS + len(folder))
            for found in (*git_folders_at(Path(folder, ".git")), *git_folders_at(Path(folder))):
                for real in (
                    self.paths.resolve("/", f"{found}/{part}", budget) for part in ("", "objects")
                ):
                    is_ours = any(within(real, own) for own in self._git_folders)
                    if not (is_ours or self.paths.may_read(real)):
                        raise self.paths.outside(f"{folder}/.git")
            folder = os.path.dirname(folder)


def refused(argv: Argv, refusal: Refused) -> ClassifiedStage:
    stage = Stage(argv=argv, kind="never", rule=refusal.code)
    return ClassifiedStage(stage, Effects("never", refusal.code), refusal)


def _is_executable(path: str) -> bool:
    return os.access(path, os.X_OK) and os.path.isfile(path)
