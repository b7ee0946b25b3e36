"""What a rule is, and how a rule that is only data reads an argv."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from ledger.format.vocabulary import Kind
from ledger.policy.paths import Access
from ledger.policy.programs.options import Parsed, parse, scan
from ledger.shell.ast import quoted

Argv = tuple[str, ...]
MAX_GUESSED_PATH_CHARACTERS = 1000


class GitCall(Struct, frozen=True):
    # Where `-C` takes it.
    folder: str
    subcommand_index: int
    subcommand: str


class Effects(Struct):
    """What an argv would do."""

    kind: Kind
    rule: str
    paths: list[tuple[str, Access]] = []
    # Why it is more than a read.
    why: str = ""
    # Trees in which the program follows links.
    follows: Sequence[str] = ()
    # The source and the target of each recursive copy.
    copies: Sequence[tuple[str, str]] = ()
    git: GitCall | None = None
    # The start and the end, in the argv, of each command that it starts.
    starts: list[tuple[int, int]] = []
    needs_bash: bool = False
    # Where in the argv its script ends, if no guard can check a script that is computed.
    script_end: int = 0
    # What starts in place of the program that was named, with the same arguments.
    replacement: Argv = ()


class Rule(Struct, frozen=True, kw_only=True):
    id: str
    programs: str
    kind: Kind = "read"
    # See `options`. An option that is not listed makes the stage project code.
    options: str = ""
    # Set for programs that can neither write nor execute, whatever their options.
    any_option: bool = False
    # Set where a computed argument could make it start a program or write a file.
    needs_guard: bool = False
    stops_at_operand: bool = False
    joins_values: bool = True
    # None if the operands are text.
    operands: Access | None = "read"
    # If set, the first operand is a pattern or a script, unless one of these options gives that.
    pattern_options: str | None = None
    # Options that change the class. `lists` take file names from a file that we do not see.
    writes: str = ""
    waits: str = ""
    lists: str = ""
    follows: str = ""
    # Options whose value picks files by name.
    picks: str = ""
    # Corrects the effects, given the working folder, where the fields above cannot describe them.
    refine: Callable[[Effects, Parsed, str], None] | None = None
    # Why it is never allowed or, for a read, why its other forms are project code.
    why: str = ""
    # Command lines that this rule must, and must not, put in its class.
    match: tuple[str, ...]
    no_match: tuple[str, ...]

    def read(self, argv: Argv, cwd: str) -> Effects:
        if self.kind == "never":
            return Effects("never", self.id, why=self.why)
        if self.kind == "network":
            return Effects("network", self.id, guesses(argv, "send"))
        if self.any_option:
            parsed = scan(argv[1:], self.options)
        else:
            parsed = parse(
                argv[1:],
                self.options,
                stop_at_operand=self.stops_at_operand,
                joins_values=self.joins_values,
            )
        if parsed.unknown and self.why:
            return project_code(argv, self.why)
        if parsed.unknown:
            effects = unknown_option(argv, parsed.unknown)
            if _is_among("-e", self.pattern_options or ""):
                effects.why += ". If it is the pattern, put -e before it"
            return effects
        effects = Effects(self.kind, self.id, parsed.paths)
        files = parsed.operands
        if self.pattern_options is not None and not parsed.has(*self.pattern_options.split()):
            files = files[1:]
        if self.operands:
            effects.paths += [(file, self.operands) for file in files]
        for name, value in parsed.options:
            if _is_among(name, self.lists):
                return project_code(argv, f"`{name}` reads files that the command does not name")
            if _is_among(name, self.writes):
                effects.kind, effects.why = "write", f"`{name}` writes a file"
            elif _is_among(name, self.waits):
                effects.kind, effects.why = "long", f"`{name}` waits for more"
            elif _is_among(name, self.follows):
                # With `any_option`, what look like operands may all be the options' values.
                roots = files if files and not self.any_option else None
                effects.follows = effects.follows or roots or [*files, "."]
            elif _is_among(name, self.picks) and not value.startswith(("!", "/")):
                effects.paths.append((value.rstrip("*"), "read"))
        if self.refine:
            self.refine(effects, parsed, cwd)
        if effects.kind != "read" and effects.rule.startswith("read."):
            # `sed -i` is judged by sed's rule, but must not be recorded as a read.
            effects.rule = effects.kind + effects.rule.removeprefix("read")
        return effects


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _is_among(name: str, listed: str) -> bool:
    return name in listed and name in listed.split()


def project_code(argv: Sequence[str], why: str = "") -> Effects:
    return Effects("project", "project", guesses(argv, "guess"), why)


def unknown_option(argv: Sequence[str], option: str) -> Effects:
    return project_code(
        argv, f"policy does not know {quoted(option)} to be harmless; spell it in full or drop it"
    )


def guesses(argv: Sequence[str], access: Access) -> list[tuple[str, Access]]:
    """Whatever might be a path in `x`, `--option=x`, `-ox` or `@x`."""
    found: list[tuple[str, Access]] = []
    for argument in argv[1:]:
        if len(argument) > MAX_GUESSED_PATH_CHARACTERS or "\n" in argument:
            continue
        forms = {argument, argument.partition("=")[2], argument[2:] * argument.startswith("-")}
        texts = {form.removeprefix("@").removeprefix("file://") for form in forms}
        found += [(text, access) for text in sorted(texts) if text]
    return found
