"""Finds every stage of a line, and settles whether the line is plain or needs bash.

How it works
------------

The walk visits each command once, at any depth: in substitutions, loops, functions, `sh -c`, xargs
and `find -exec`. It runs nothing and knows no variable's value. It assumes that each `cd` succeeds,
and forgets the folder after one that is computed or may be skipped.

A line is plain if it has only literal words, `*`, pipes, lists, the usual redirections and `cd`,
each only where starting the programs ourselves gives exactly bash's result. Its commands are judged
again as they start. Any other line goes to bash whole, and is judged only here.

A line of reads in bash stays a read though its arguments are computed, because of three things:

1. The read sandbox stops writes and the network, and hides secret files. Where the sandbox cannot
   do that, or the line also writes and so gets another sandbox, the line is project code.
2. Whatever could make bash itself run unseen text is project code: a computed program, `eval`,
   a variable such as PATH, or arithmetic on text (see `variables`). The walk calls these doubts.
3. A program that a computed argument could make start another or write in /tmp, such as find or
   uniq, starts through a guard that refuses those (see `execution.guards`). git always does.
"""

import os
import re
import shlex
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from ledger.files import within
from ledger.format.vocabulary import SandboxLevel
from ledger.policy import builtins
from ledger.policy.classify import RULES, ClassifiedStage, Classifier, refused
from ledger.policy.programs.rule import Effects, names, project_code
from ledger.policy.programs.writes import spelled_out
from ledger.policy.variables import doubts_about
from ledger.policy.wrappers import SHELLS, WRAPPERS, inline_script, text_to_run, unwrap, with_names
from ledger.shell.ast import UNKNOWN, Command, Notes, Script, Word, literal, quoted, too_large
from ledger.shell.budget import COMMAND_STEPS, WORD_STEPS, Budget
from ledger.shell.parser import ParsedLine, assigned_value, parse

MAX_WRAPPERS = 16
WRITING_KINDS = ("project", "write", "network")
# A guarded find may start only these, as no argument makes them start anything else.
STARTED_BY_FIND = names(
    "cat head tail wc grep ls stat du echo basename dirname md5sum sha256sum file jq cut nl cmp"
)
_PRINTERS = names("printenv env echo printf true false")
_LOGIN_OPTION = re.compile(r"-\w*l|--login")


class PlainCommand(Struct, frozen=True):
    command: Command
    # Where the plan expects it to run, and what the plan found in it.
    cwd: str
    stages: list[ClassifiedStage]


class PlainLine(Struct, frozen=True):
    # Each pipeline, after the operator that joins it to the one before.
    pipelines: list[tuple[str, list[PlainCommand]]]


class BashLine(Struct, frozen=True):
    bash: str
    text: str
    ends_in_ampersand: bool
    # These apply only to a read. The first maps a program's name to its real place.
    guarded: dict[str, str] = {}
    disabled_builtins: set[str] = set()
    # `which`, `type` and `command`, which should look where project code does, and what runs each.
    # Also a virtualenv's programs, and what runs in their place.
    lookups: dict[str, str] = {}


class LineWalk:
    def __init__(self, classifier: Classifier, budget: Budget, text: str) -> None:
        self.stages: list[ClassifiedStage] = []
        self._classifier, self._budget = classifier, budget
        self._environment = environment = classifier.environment.read
        self._known = {"HOME": environment["HOME"], "TMPDIR": environment["TMPDIR"]}
        self._notes = Notes()
        self._bash = BashLine(classifier.system_program("bash"), text, False)
        self._plain = PlainLine([])
        self._functions: set[str] = set()
        self._started_by_find: set[str] = set()
        self._moves = self._depth = 0

    def parse(self, text: str) -> ParsedLine:
        parsed = parse(text, self._notes, self._known, self._budget)
        while self._notes.functions:
            self._define(self._notes.functions.pop())
        if not parsed.is_whole:
            self._notes.is_plain = False
            self._notes.doubts.append("policy cannot read all of its syntax")
        return parsed

    def finish(
        self, script: Script, cwd: str, level: SandboxLevel, *, needs_bash: bool = False
    ) -> PlainLine | BashLine:
        self._script(script, cwd)
        if self._notes.is_plain and not needs_bash:
            return self._plain
        doubt = next(iter(self._doubts(cwd, level)), "")
        effects = Effects("project" if doubt else "read", "shell.bash", why=doubt)
        bash = self._classifier.stage((), effects, cwd, self._budget, self._bash.bash)
        self.stages.insert(0, bash)
        return replace(self._bash, ends_in_ampersand=bool(script) and script[-1].is_background)

    def _doubts(self, cwd: str, level: SandboxLevel) -> list[str]:
        notes, kinds = self._notes, {found.stage.kind for found in self.stages}
        programs = [found.stage for found in self.stages if found.stage.program]
        only_prints = all(stage.argv[0] in _PRINTERS for stage in programs)
        doubts = [*notes.doubts, *doubts_about(notes, self._environment, only_prints=only_prints)]
        if "find" in self._bash.guarded and self._started_by_find - STARTED_BY_FIND:
            doubts.append("find has computed arguments, and starts a program that can start others")
        for name in self._classifier.shadowed.intersection(stage.argv[0] for stage in programs):
            doubts.append(f"the first {quoted(name)} on PATH is a link into the project")
        if level == "none":
            doubts.append("there is no sandbox here to confine bash. Write a plain line instead")
        open_kinds = {found.stage.kind for found in self.stages if found.is_open}
        if level == "partial" and open_kinds & {"read", "long", "write"}:
            doubts.append("only a full sandbox hides secret files from a computed name")
        if not kinds.isdisjoint(WRITING_KINDS):
            if open_kinds & {"read", "long"} or self._bash.guarded or self._bash.disabled_builtins:
                doubts.append("it may also write, so nothing holds its reads to reading")
            for stage in programs:
                found = self._classifier.project_program(stage.argv[0], cwd, self._budget)
                if found != stage.program and within(found, self._classifier.paths.workspace):
                    doubts.append(f"bash will find the project's own {quoted(stage.argv[0])}")
        return doubts

    def _script(self, script: Script, cwd: str | None) -> str | None:
        """Returns the folder afterwards."""
        for pipeline in script:
            planned = []
            for command in pipeline.commands:
                start = len(self.stages)
                after = self._command(command, cwd)
                planned.append(PlainCommand(command, cwd or "", self.stages[start:]))
                if len(pipeline.commands) > 1:
                    self._notes.is_plain &= not command.words or command.words[0].text != "cd"
                elif pipeline.after != "||":
                    cwd = after
            self._plain.pipelines.append((pipeline.after, planned))
        return cwd

    def _command(self, command: Command, cwd: str | None) -> str | None:
        redirections, after = command.redirections, cwd
        self._budget.spend(COMMAND_STEPS * (2 + len(redirections)) // 2)
        values = [value for _, value in command.assignments]
        for word in (*values, *command.words, *(each.target for each in redirections)):
            for script in word.scripts:
                self._script(script, cwd)
        if command.form == "simple" and command.words:
            after = self._call(command.words, cwd, by_shell=True)
            if (first := command.words[0].text) in SHELLS or first in ("eval", "trap"):
                self._inner_text(text_to_run(command), None if first == "trap" else cwd)
            self._notes.exported.update(name for name, _ in command.assignments if name != "IFS")
        if command.assignments:
            self._notes.bindings += command.assignments
            shown = [literal(f"{name}={value.shown}") for name, value in command.assignments]
            self._add(shown, Effects("read", "shell.variables"), cwd)
        if redirections and (not command.words or command.words[0].text == "cd"):
            self._notes.is_plain = False
        for redirection in redirections:
            target = redirection.target.text
            if redirection.action != "data" and target != "/dev/null":
                self._notes.is_plain &= bool(target) and not target.startswith("/dev/")
            if found := self._classifier.redirection(redirection, cwd, self._budget):
                self._budget.spend(len(target) // 16)
                self.stages.append(found)
        for body in command.bodies:
            moves = self._moves
            end = self._script(body, None if command.form == "function" else after)
            if command.form == "group":
                after = end
            elif command.form != "subshell" and moves != self._moves:
                after = None
        return after

    def _define(self, name: str) -> None:
        """A definition may be skipped, and a call then reaches whatever else has that name."""
        is_taken = name in builtins.BUILTINS or name in RULES or not re.fullmatch(r"[\w-]+", name)
        if is_taken or self._classifier.project_program(name, "/", self._budget):
            self._notes.doubts.append(f"the function {quoted(name)} has a command's name")
        else:
            self._functions.add(name)

    def _call(self, words: Sequence[Word], cwd: str | None, *, by_shell: bool) -> str | None:
        """`by_shell` is false below a wrapper, which knows no functions."""
        self._budget.spend(sum([WORD_STEPS + len(word.text) // 16 for word in words]))
        first = words[0]
        name = self._classifier.system_name(first.text)
        if by_shell and first.text in self._functions:
            return cwd
        if not first.is_literal or not first.text:
            self._notes.is_plain = False
            self._add(words, project_code((), "the program's name is computed"), cwd)
        elif name in WRAPPERS and (wrapped := unwrap(name, words)):
            self._wrapper(name, wrapped.own, wrapped.doubt, cwd)
            for word in wrapped.own if name == "env" else ():
                if "=" in word.text:
                    self._notes.exported.add(variable := word.text.partition("=")[0])
                    self._notes.bindings.append((variable, assigned_value(word)))
            self._start(wrapped.inner, cwd)
        elif name in SHELLS and (inline := inline_script(name, words)):
            script, doubt = inline
            self._wrapper(name, words, doubt, cwd)
            if any(_LOGIN_OPTION.match(word.text) for word in words[1 : words.index(script)]):
                self._guard(first)
            self._inner_text(script.text, cwd)
        elif first.text in builtins.BUILTINS:
            return self._builtin(words, cwd, by_shell)
        else:
            self._program(name, words, cwd)
        return cwd

    def _inner_text(self, text: str, cwd: str | None) -> None:
        if text.strip(UNKNOWN):
            self._descend(1)
            self._script(self.parse(text.replace(UNKNOWN, "${computed}")).script, cwd)
            self._descend(-1)

    def _wrapper(self, name: str, words: Sequence[Word], doubt: str, cwd: str | None) -> None:
        effects = Effects("project" if doubt else "read", "wrapper", why=doubt)
        program = self._classifier.system_program(name)
        self._show(self._classifier.stage((), effects, cwd, self._budget, program), words)

    def _start(self, words: Sequence[Word], cwd: str | None) -> None:
        self._descend(1)
        if words:
            self._call(words, cwd, by_shell=False)
        self._descend(-1)

    def _descend(self, levels: int) -> None:
        self._notes.is_plain = False
        self._depth += levels
        if self._depth > MAX_WRAPPERS:
            raise too_large(f"The command nests over {MAX_WRAPPERS} programs that start others")

    def _builtin(self, words: Sequence[Word], cwd: str | None, by_shell: bool) -> str | None:
        name, argv = words[0].text, tuple(word.text for word in words)
        effects = Effects("read", "shell.builtin")
        if not (by_shell and builtins.is_harmless(words, self._notes)):
            effects = project_code(argv, "policy cannot see what this builtin makes bash do")
        elif name in ("type", "command"):
            self._bash.lookups[name] = f"builtin {name}"
        target = words[-1]
        moves = argv[:-1] == ("cd",) and target.is_literal and target.text[:1] not in "-"
        effects.paths += [(target.text, "read")] * moves
        self._add(words, effects, cwd)
        self._moves += name in ("cd", "pushd", "popd")
        if not (moves and cwd):
            self._notes.is_plain = False
            return None if name in ("cd", "pushd", "popd") else cwd
        # Bash remembers the way through a link, also one that an earlier command has just made.
        typed = os.path.normpath(os.path.join(cwd, target.text))
        is_direct = typed == self._classifier.paths.resolve(cwd, target.text, self._budget)
        if not (is_direct and os.path.isdir(typed)):
            may_appear = any(found.stage.kind in WRITING_KINDS for found in self.stages)
            self._notes.is_plain &= is_direct and not may_appear
        return typed if is_direct else None

    def _program(self, name: str, words: Sequence[Word], cwd: str | None) -> None:
        argv = tuple([UNKNOWN if word.text == "-" + UNKNOWN else word.text for word in words])
        if name == "rm":
            argv += tuple(text for w in words if UNKNOWN in w.text for text in spelled_out(w.shown))
        found = self._classifier.command(argv, cwd, self._budget)
        effects, rule = found.effects, RULES.get(name)
        if name == "find" and (starts := [w for w in words if (w.text, "remove") in effects.paths]):
            # A find that deletes all that it meets is `rm -r` by another name.
            as_rm = ("rm", "-r", *(text for word in starts for text in spelled_out(word.shown)))
            if refusal := self._classifier.command(as_rm, cwd, self._budget).refusal:
                found = refused(argv, refusal)
        self._show(found, words)
        if rule and rule.refine:
            self._budget.spend(sum(map(len, argv)))
        self._notes.is_plain &= builtins.is_like_its_program(argv) and not effects.needs_bash
        if name == "which" and found.stage.program:
            self._bash.lookups[name] = shlex.quote(found.stage.program)
        if effects.replacement:
            self._replace(argv[0], shlex.join(effects.replacement), cwd)
        if name in ("test", "[", "printf") and builtins.may_name_variable(words):
            self._bash.disabled_builtins.add(name)
            # The program can take the builtin's place only in the outermost shell, and without -v.
            if self._depth or any(word.startswith("-v") for word in argv):
                self._notes.doubts.append(f"{quoted(name)} may set or evaluate a variable")
        varies = not all(words[n].is_literal for n in found.stage.patterns)
        found.is_open |= effects.needs_bash and effects.kind == "write"
        found.is_open |= varies and not (rule and rule.any_option and rule.operands is None)
        if varies and any(word.may_shift for word in words[: effects.script_end]):
            self._notes.doubts.append(
                f"{name} may get another script; put each value apart, quoted"
            )
        needs_guard = name == "find" or (rule and rule.needs_guard)
        if effects.kind == "read" and (name == "git" or (varies and needs_guard)):
            self._guard(words[0])
        for start, end in effects.starts:
            inner = with_names(words[start:end], "{}", several=argv[end : end + 1] == ("+",))
            self._started_by_find.update(argv[start : start + 1])
            self._start(inner, None if argv[start - 1].endswith("dir") else cwd)

    def _replace(self, name: str, replacement: str, cwd: str | None) -> None:
        """In bash a function does that, which only the outermost shell knows."""
        is_clear = not self._depth and cwd and re.fullmatch(r"[\w./-]+", name)
        if not is_clear or self._bash.lookups.setdefault(name, replacement) != replacement:
            self._notes.doubts.append(f"bash will find the project's own {quoted(name)}")

    def _guard(self, name: Word) -> None:
        if "/" in name.text:
            self._notes.doubts.append(f"write {quoted(name.text)} without its folder")
        elif program := self._classifier.system_program(name.text):
            self._bash.guarded[name.text] = program

    def _add(self, words: Sequence[Word], effects: Effects, cwd: str | None) -> None:
        self._show(self._classifier.stage((), effects, cwd, self._budget), words)

    def _show(self, found: ClassifiedStage, words: Sequence[Word]) -> None:
        """Add a stage with its words as typed, which are the same in every process."""
        argv = tuple([word.shown for word in words])
        patterns = tuple([n for n, w in enumerate(words) if w.globs or w.shown != w.text])
        if patterns or argv != found.stage.argv:
            computed = tuple([n for n in patterns if UNKNOWN in words[n].text])
            found.stage = replace(found.stage, argv=argv, patterns=patterns, computed=computed)
        self.stages.append(found)
