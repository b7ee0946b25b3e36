"""The operator's `policy.toml`.

`FileKeys` and `_RuleKeys` declare what the file may hold. To add a key, add a field there, with a
type whose description completes the sentence "`key` must be ...". Give OperatorPolicy a tuple of
the same name, and the administrator's policy can limit it.
"""

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from ledger.config.settings import PARSERS, Settings
from ledger.config.spellings import Argv, likely_spellings, usual_spelling
from ledger.errors import BadInput
from ledger.files import read_user_text
from ledger.format.codec import map_text
from ledger.network.hosts import PROXY_PORT, HostPattern, local_ports, parse_allowed

MAX_POLICY_BYTES = 1 << 20
RuleAction = Literal["allow", "ask", "deny"]
_ACTIONS: tuple[RuleAction, ...] = ("allow", "ask", "deny")
# Signs of a pattern, a list of choices, shell syntax or a word processor. Rules know none of them.
_NOT_LITERAL = re.compile(r"""[*?\[\]{}()|,;&<>$^!`'"\\\u2010-\u201f\uff01-\uff5e]""")
_SHELL_KEYWORDS = ("if", "then", "else", "for", "while", "until", "do", "case", "function")

_Text = Annotated[str, Meta(description="one string in quotes")]
_Item = Annotated[str, Meta(pattern=r"^\s*[^\s\x00][^\x00]*$")]
_Strings = Annotated[
    tuple[_Item, ...] | _Item,
    Meta(description='a list of strings that are not empty, as in ["a", "b"]'),
]
_Port = Annotated[int, Meta(ge=1, le=65_535)]
_Ports = Annotated[
    tuple[_Port, ...] | _Port,
    Meta(description="a list of ports from 1 to 65535, without quotes, as in [3000, 5173]"),
]
_Tables = Annotated[
    tuple[dict[str, Any], ...], Meta(description="tables that each start with the line [[rule]]")
]


class FileKeys(Struct, frozen=True):
    readable: _Strings = ()
    writable: _Strings = ()
    secret_files: _Strings = ()
    pass_variables: _Strings = ()
    allowed_hosts: _Strings = ()
    forward_ports: _Ports = ()
    rule: _Tables = ()


class _RuleKeys(Struct, frozen=True):
    action: _Text = ""
    program: _Text = ""
    subcommand: _Strings = ()
    flags: _Strings = ()
    reason: _Text = ""
    match: _Strings = ()
    no_match: _Strings = ()


_Keys = TypeVar("_Keys", bound=Struct)
_PolicyKeys = TypeVar("_PolicyKeys", bound=FileKeys)


class OperatorRule(Struct, frozen=True, kw_only=True):
    id: str
    action: RuleAction
    program: str
    subcommand: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    reason: str = ""

    def matches(self, argv: Argv) -> bool:
        """An allow matches to the letter; an ask or a deny matches every likely spelling."""
        own = (self.program, *self.subcommand)
        if self.action == "allow":
            return self._allows(own, argv) or self._allows(
                usual_spelling(own), usual_spelling(argv)
            )
        return any(
            self._restricts(words, spelling)
            for words in {own, usual_spelling(own)}
            for spelling in likely_spellings(argv)
        )

    def _allows(self, words: Argv, argv: Argv) -> bool:
        return (
            os.path.normpath(argv[0]) == os.path.normpath(words[0])
            and ("/" in argv[0]) == ("/" in words[0])
            and argv[1 : len(words)] == words[1:]
            and (not self.flags or any(a.partition("=")[0] in self.flags for a in argv[1:]))
        )

    def _restricts(self, words: Argv, argv: Argv) -> bool:
        return (
            os.path.basename(argv[0]).lower() == os.path.basename(words[0]).lower()
            and may_name(words[1:], argv[1:])
            and (not self.flags or any(_may_spell(f, a) for f in self.flags for a in argv[1:]))
        )


def may_name(subcommand: tuple[str, ...], arguments: tuple[str, ...]) -> bool:
    """Whether these are the first operands, given that any option may have taken a value."""
    wanted, after_option = list(subcommand), False
    for argument in arguments:
        if not wanted:
            break
        if wanted[0].startswith("-"):
            # An option written into the subcommand, as in "push --force", may stand anywhere.
            if argument == wanted[0] or _may_spell(wanted[0], argument):
                del wanted[0]
        elif argument.lower() == wanted[0].lower():
            del wanted[0]
        elif not after_option and not argument.startswith(("-", "+")):
            return False
        after_option = argument.startswith("-") and "=" not in argument
    return not wanted


def _may_spell(flag: str, argument: str) -> bool:
    name = argument.partition("=")[0]
    if flag.startswith("--"):
        return len(name) > 2 and flag.lower().startswith(name.lower())
    if len(flag) == 2:
        return name.startswith("-") and not name.startswith("--") and flag[1] in name[1:]
    return name.lower() == flag.lower()


class OperatorPolicy(Struct, frozen=True, kw_only=True):
    text: str = ""
    readable: tuple[Path, ...] = ()
    writable: tuple[Path, ...] = ()
    secret_files: tuple[str, ...] = ()
    pass_variables: tuple[str, ...] = ()
    allowed_hosts: tuple[HostPattern, ...] = ()
    forward_ports: tuple[int, ...] = ()
    rules: tuple[OperatorRule, ...] = ()

    def rule_for(self, argv: tuple[str, ...]) -> OperatorRule | None:
        """The strictest rule that matches."""
        if not (self.rules and argv):
            return None
        matching = (rule for rule in self.rules if rule.matches(argv))
        return max(matching, key=lambda rule: _ACTIONS.index(rule.action), default=None)


def load_operator_policy(settings: Settings) -> OperatorPolicy:
    """The user's policy, within the administrator's if there is one."""
    path, home = settings.policy_file, settings.term_mcp_home
    is_absent = path == home / "policy.toml" and not os.path.lexists(path)
    policy = OperatorPolicy() if is_absent else read_operator_policy(path)
    if settings.administrator:
        policy = settings.administrator.limit_policy(policy)
    user_home = Path(os.path.realpath(os.path.expanduser("~")))
    for key, folders in (("readable", policy.readable), ("writable", policy.writable)):
        for folder in folders:
            fault = ""
            if home.is_relative_to(folder) or folder.is_relative_to(home):
                fault = f"overlaps TERM_MCP_HOME ({home}) and so its keys"
            elif key == "writable" and user_home.is_relative_to(folder):
                fault = "holds your home folder, and so the files that your shell runs"
            elif key == "writable" and folder.is_file():
                fault = "is a file"
            if fault:
                raise BadInput(
                    f"The policy file {path} is not valid: `{key}` has {folder}, which {fault}. "
                    "List narrower folders."
                )
    return policy


def read_operator_policy(path: Path) -> OperatorPolicy:
    return read_policy(path, FileKeys)[2]


def read_policy(
    path: Path, allowed: type[_PolicyKeys], prepare: Callable[[str], str] = str
) -> tuple[_PolicyKeys, frozenset[str], OperatorPolicy]:
    """The keys, the names of those that the file gives, and the policy that they make."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    text = read_user_text(path, "policy file", MAX_POLICY_BYTES)
    try:
        table = tomllib.loads(text)
        keys = _checked(table, allowed)
        return keys, frozenset(table), _policy(text, map_text(keys, prepare))
    except RecursionError:
        raise BadInput(f"The policy file {path} nests too deeply. Use flat lists.") from None
    except ValueError as error:
        raise BadInput(f"The policy file {path} is not valid: {error}") from None


def _policy(text: str, keys: FileKeys) -> OperatorPolicy:
    rules = []
    for number, item in enumerate(keys.rule, 1):
        try:
            rules.append(_rule(number, item))
        except ValueError as error:
            raise ValueError(f"in rule {number}{_line_of_rule(text, number)}, {error}") from None
    allowed_hosts = tuple(_host_pattern(text, item) for item in _items(keys.allowed_hosts))
    return OperatorPolicy(
        text=text,
        readable=tuple(_real_path("readable", item) for item in _items(keys.readable)),
        writable=tuple(_real_path("writable", item) for item in _items(keys.writable)),
        secret_files=tuple(map(_secret_file, _items(keys.secret_files))),
        pass_variables=tuple(map(_variable, _items(keys.pass_variables))),
        allowed_hosts=allowed_hosts,
        forward_ports=_forward_ports(keys.forward_ports, allowed_hosts),
        rules=tuple(rules),
    )


def _checked(table: dict[str, Any], keys: type[_Keys]) -> _Keys:
    """Converts key by key, so that a fault's place is known without reading msgspec's message."""
    types = {field.name: field.type for field in msgspec.structs.fields(keys)}
    values = {}
    for key, value in table.items():
        if key not in types and key in FileKeys.__struct_fields__:
            raise ValueError(f"`{key}` is out of place. Move it above the first [[rule]].")
        if key not in types:
            raise ValueError(f"the key {key!r} is unknown. Use {', '.join(types)}.")
        try:
            values[key] = msgspec.convert(value, types[key])
        except msgspec.ValidationError:
            wanted = types[key].__metadata__[-1].description
            raise ValueError(f"`{key}` must be {wanted}.") from None
    return keys(**values)


def _items(value: tuple[str, ...] | str) -> tuple[str, ...]:
    return tuple(map(str.strip, (value,) if isinstance(value, str) else value))


def _rule(number: int, table: dict[str, Any]) -> OperatorRule:
    import shlex

    keys = _checked(table, _RuleKeys)
    action = next((a for a in _ACTIONS if a == keys.action.strip().lower()), None)
    if action is None:
        raise ValueError('set `action` to "allow", "ask" or "deny".')
    program = keys.program.strip()
    if len(program.split()) != 1 or program.endswith("/") or program in _SHELL_KEYWORDS:
        raise ValueError('set `program` to one name, such as "npm". The rest is `subcommand`.')
    for flag in _items(keys.flags):
        if not re.fullmatch(r"--?[^-\s=][^\s=]*", flag):
            raise ValueError(f'{flag!r} in `flags` is not a flag. Write "-f" or "--force".')
    rule = OperatorRule(
        id=f"operator.{number}",
        action=action,
        program=os.path.expanduser(program),
        subcommand=tuple(map(os.path.expanduser, " ".join(_items(keys.subcommand)).split())),
        flags=_items(keys.flags),
        reason=keys.reason.strip(),
    )
    for key, examples in (("match", keys.match), ("no_match", keys.no_match)):
        for example in _items(examples):
            argv = tuple(map(os.path.expanduser, shlex.split(example)))
            if rule.matches(argv) != (key == "match"):
                raise ValueError(f"the rule contradicts {example!r} in `{key}`. Correct either.")
    if not keys.match and (doubt := _why_nothing_would_match(rule, keys)):
        raise ValueError(f"{doubt} If it is meant to the letter, add an example in `match`.")
    return rule


def _why_nothing_would_match(rule: OperatorRule, keys: _RuleKeys) -> str | None:
    """A deny that matches nothing is worse than none, because its author relies on it."""
    for key in ("program", "subcommand", "flags"):
        for text in _items(getattr(keys, key)):
            if _NOT_LITERAL.search(text) or not "".join(text.split()).isprintable():
                every = "" if key == "program" else f", or leave `{key}` out to cover all"
                return (
                    f"{text!r} in `{key}` is not plain words, and rules have no patterns. "
                    f"Write one rule for each{every}."
                )
    if len(_items(keys.subcommand)) > 1:
        return (
            'a list in `subcommand` is one sequence of words, as "run lint" is. '
            "Write it as one string, or write one rule for each choice."
        )
    if rule.subcommand and rule.subcommand[0].lower() == os.path.basename(rule.program).lower():
        return "`subcommand` repeats the program. Give only the words after it."
    return None


def _line_of_rule(text: str, number: int) -> str:
    lines = [n for n, line in enumerate(text.split("\n"), 1) if re.match(r"\s*\[\[\s*rule", line)]
    return f" (line {lines[number - 1]})" if number <= len(lines) else ""


def _host_pattern(text: str, item: str) -> HostPattern:
    try:
        return parse_allowed(item)
    except ValueError as error:
        line = _line_of_item(text, "allowed_hosts", item)
        raise ValueError(f"{item[:80]!r} in `allowed_hosts`{line} is faulty: {error}.") from None


def _line_of_item(text: str, key: str, item: str) -> str:
    is_past_key = False
    for number, line in enumerate(text.split("\n"), 1):
        # The strings of a line, with an empty one for its comment.
        strings = re.findall(r"""["']([^"']*)["']|#.*""", line)
        is_past_key = is_past_key or line.lstrip(" \t\"'").startswith(key)
        if is_past_key and item in map(str.strip, strings):
            return f" (line {number})"
    return ""


def _forward_ports(value: tuple[int, ...] | int, hosts: tuple[HostPattern, ...]) -> tuple[int, ...]:
    ports = sorted({value} if isinstance(value, int) else set(value))
    if PROXY_PORT in ports:
        raise ValueError(f"port {PROXY_PORT} in `forward_ports` is the proxy's. Remove it.")
    if both := set(ports).intersection(local_ports(hosts)):
        raise ValueError(
            f"port {min(both)} is in `forward_ports`, for a command's server, and in "
            "`allowed_hosts`, for one of this machine's. Remove it from either."
        )
    return tuple(ports)


def _secret_file(text: str) -> str:
    if re.search(r"^!|[\\|]|\$[{A-Z]|\{.*,|, |(?:^|/)\.\.(?:/|$)|./\.?/", text):
        raise ValueError(
            f"{text!r} in `secret_files` would match no file. Give a name, the end of a path or "
            "`folder/`, one to a string, with * and ? as the only wildcards."
        )
    return os.path.expanduser(text)


def _real_path(key: str, text: str) -> Path:
    path = os.path.expanduser(text)
    if not os.path.isabs(path) or not set(path).isdisjoint("*?$"):
        raise ValueError(
            f"{text!r} in `{key}` must start with / or ~ and have no wildcard or variable."
        )
    return Path(os.path.realpath(path))


def _variable(name: str) -> str:
    if not (name.isascii() and name.isidentifier()):
        raise ValueError(f"{name!r} in `pass_variables` is not a variable's name. List names only.")
    if name in PARSERS:
        raise ValueError(f"{name} in `pass_variables` is a setting of term-mcp. Remove it.")
    return name
