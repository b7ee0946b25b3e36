"""The operator's `policy.toml`."""

import os
import re
import sys
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from ledger.config.settings import PARSERS, Settings
from ledger.errors import BadInput
from ledger.files import read_user_text

MAX_POLICY_BYTES = 1 << 20
RuleAction = Literal["allow", "ask", "deny"]
_ACTIONS: tuple[RuleAction, ...] = ("allow", "ask", "deny")
_TOP_KEYS = ("readable", "secret_files", "pass_variables", "rule")
_RULE_KEYS = ("action", "program", "subcommand", "flags", "reason", "match", "no_match")


class OperatorRule(Struct, frozen=True, kw_only=True):
    id: str
    action: RuleAction
    program: str
    subcommand: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    reason: str = ""

    def matches(self, argv: tuple[str, ...]) -> bool:
        """An allow matches to the letter; an ask or a deny matches every likely spelling."""
        if self.action == "allow":
            return (
                os.path.normpath(argv[0]) == os.path.normpath(self.program)
                and ("/" in argv[0]) == ("/" in self.program)
                and argv[1 : 1 + len(self.subcommand)] == self.subcommand
                and (not self.flags or any(a.partition("=")[0] in self.flags for a in argv[1:]))
            )
        return (
            os.path.basename(argv[0]).lower() == os.path.basename(self.program).lower()
            and _may_name(self.subcommand, argv[1:])
            and (not self.flags or any(_may_spell(f, a) for f in self.flags for a in argv[1:]))
        )


def _may_name(subcommand: tuple[str, ...], arguments: tuple[str, ...]) -> bool:
    """Whether these are the first operands, given that any option may have taken a value."""
    wanted, after_option = list(subcommand), False
    for argument in arguments:
        if wanted and argument == wanted[0]:
            del wanted[0]
        elif wanted and not after_option and not argument.startswith(("-", "+")):
            return False
        after_option = argument.startswith("-") and "=" not in argument
    return not wanted


def _may_spell(flag: str, argument: str) -> bool:
    name = argument.partition("=")[0]
    if flag.startswith("--"):
        return len(name) > 2 and flag.startswith(name)
    if len(flag) == 2:
        return name.startswith("-") and not name.startswith("--") and flag[1] in name[1:]
    return name == flag


class OperatorPolicy(Struct, frozen=True, kw_only=True):
    text: str = ""
    readable: tuple[Path, ...] = ()
    secret_files: tuple[str, ...] = ()
    pass_variables: tuple[str, ...] = ()
    rules: tuple[OperatorRule, ...] = ()

    def rule_for(self, argv: tuple[str, ...]) -> OperatorRule | None:
        """The strictest rule that matches."""
        if not (self.rules and argv):
            return None
        matching = (rule for rule in self.rules if rule.matches(argv))
        return max(matching, key=lambda rule: _ACTIONS.index(rule.action), default=None)


def load_operator_policy(settings: Settings) -> OperatorPolicy:
    path, home = settings.policy_file, settings.term_mcp_home
    if path == home / "policy.toml" and not os.path.lexists(path):
        return OperatorPolicy()
    policy = read_operator_policy(path)
    for readable in policy.readable:
        if home.is_relative_to(readable) or readable.is_relative_to(home):
            raise BadInput(
                f"The policy file {path} is not valid: `readable` has {readable}, which overlaps "
                f"TERM_MCP_HOME ({home}) and so its keys. List narrower folders."
            )
    return policy


def read_operator_policy(path: Path) -> OperatorPolicy:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    text = read_user_text(path, "policy file", MAX_POLICY_BYTES)
    try:
        return _policy(text, tomllib.loads(text))
    except RecursionError:
        raise BadInput(f"The policy file {path} nests too deeply. Use flat lists.") from None
    except ValueError as error:
        raise BadInput(f"The policy file {path} is not valid: {error}") from None


def _policy(text: str, table: dict[str, Any]) -> OperatorPolicy:
    _check_keys(table, _TOP_KEYS)
    tables = table.get("rule", [])
    if not isinstance(tables, list) or not all(isinstance(item, dict) for item in tables):
        raise ValueError("start each rule with the line [[rule]].")
    rules = []
    for number, item in enumerate(tables, 1):
        try:
            rules.append(_rule(number, item))
        except ValueError as error:
            raise ValueError(f"in rule {number}{_line_of_rule(text, number)}, {error}") from None
    return OperatorPolicy(
        text=text,
        readable=tuple(map(_readable, _strings(table, "readable"))),
        secret_files=tuple(map(os.path.expanduser, _strings(table, "secret_files"))),
        pass_variables=tuple(map(_variable, _strings(table, "pass_variables"))),
        rules=tuple(rules),
    )


def _rule(number: int, table: dict[str, Any]) -> OperatorRule:
    import shlex

    for key in _TOP_KEYS:
        if key in table:
            raise ValueError(f"`{key}` is out of place. Move it above the first [[rule]].")
    _check_keys(table, _RULE_KEYS)
    action = next((a for a in _ACTIONS if a == _string(table, "action").lower()), None)
    if action is None:
        raise ValueError('set `action` to "allow", "ask" or "deny".')
    program = _string(table, "program")
    if len(program.split()) != 1 or not set(program).isdisjoint("*?"):
        raise ValueError('set `program` to one name, such as "npm". The rest is `subcommand`.')
    flags = _strings(table, "flags")
    for flag in flags:
        if not re.fullmatch(r"--?[^-\s=][^\s=]*", flag):
            raise ValueError(f'{flag!r} in `flags` is not a flag. Write "-f" or "--force".')
    rule = OperatorRule(
        id=f"operator.{number}",
        action=action,
        program=program,
        subcommand=tuple(" ".join(_strings(table, "subcommand")).split()),
        flags=flags,
        reason=_string(table, "reason"),
    )
    for key, expected in (("match", True), ("no_match", False)):
        for example in _strings(table, key):
            if rule.matches(tuple(shlex.split(example))) != expected:
                raise ValueError(f"the rule contradicts {example!r} in `{key}`. Correct either.")
    return rule


def _line_of_rule(text: str, number: int) -> str:
    lines = [n for n, line in enumerate(text.split("\n"), 1) if re.match(r"\s*\[\[\s*rule", line)]
    return f" (line {lines[number - 1]})" if number <= len(lines) else ""


def _check_keys(table: dict[str, Any], known: tuple[str, ...]) -> None:
    for key in table:
        if key not in known:
            raise ValueError(f"the key {key!r} is unknown. Use {', '.join(known)}.")


def _string(table: dict[str, Any], key: str) -> str:
    value = table.get(key, "")
    if not isinstance(value, str):
        raise ValueError(f"`{key}` must be one string in quotes.")
    return value.strip()


def _strings(table: dict[str, Any], key: str) -> tuple[str, ...]:
    value = table.get(key, [])
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) and item.strip() and "\0" not in item for item in items):
        raise ValueError(f'`{key}` must be a list of strings that are not empty, as in ["a", "b"].')
    return tuple(item.strip() for item in items)


def _readable(text: str) -> Path:
    path = os.path.expanduser(text)
    if not os.path.isabs(path) or not set(path).isdisjoint("*?$"):
        raise ValueError(
            f"{text!r} in `readable` must start with / or ~ and have no wildcard or variable."
        )
    return Path(os.path.realpath(path))


def _variable(name: str) -> str:
    if not (name.isascii() and name.isidentifier()):
        raise ValueError(f"{name!r} in `pass_variables` is not a variable's name. List names only.")
    if name in PARSERS:
        raise ValueError(f"{name} in `pass_variables` is a setting of term-mcp. Remove it.")
    return name
