"""The administrator's policy, which every setting and every policy file of a user can only tighten.

Its rules and secret files join the user's. Each of its other lists is a limit on the user's list of
that name, and grants nothing by itself.
"""

import os
import pwd
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from blake3 import blake3
from msgspec import Meta, Struct
from msgspec.structs import replace

from ledger.config.policy_file import FileKeys, OperatorPolicy, read_policy
from ledger.config.settings import PARSERS, Settings
from ledger.errors import BadInput
from ledger.format.vocabulary import Mode, SandboxLevel
from ledger.network.hosts import WEB_PORTS, HostPattern

_Network = Literal["false", "listed", "ask", "true"]
# Each from the tightest to the widest.
_SCALES: dict[str, tuple[str, ...]] = {
    "APPROVAL_MODE": get_args(Mode),
    "ALLOW_NETWORK": get_args(_Network),
}
_LEVELS: tuple[SandboxLevel, ...] = get_args(SandboxLevel)
# Through these, an agent can answer its own request.
_UNATTENDED_CHANNELS = ("tool", "http-elicitation")


class _AdministratorKeys(FileKeys, frozen=True):
    max_mode: Annotated[Mode, Meta(description='"inspect", "confirm" or "trusted"')] = "trusted"
    max_network: Annotated[
        _Network | bool | None, Meta(description='"false", "listed", "ask" or "true"')
    ] = None
    require_sandbox: Annotated[
        SandboxLevel | None, Meta(description='"full", "partial" or "none"')
    ] = None


class AdministratorPolicy(Struct, frozen=True, kw_only=True):
    path: Path
    policy: OperatorPolicy
    # The names of the lists that it limits.
    lists: frozenset[str]
    # By variable, the widest value that it allows.
    widest: dict[str, str]
    # None asks for the strongest level that the machine has.
    sandbox: SandboxLevel | None
    # The user's settings that it has tightened, as NAME=value.
    overridden: tuple[str, ...] = ()

    @property
    def digest(self) -> str:
        return blake3(self.policy.text.encode()).hexdigest()

    def limit_settings(self, settings: Settings) -> Settings:
        asked, allowed = settings.described(), {}
        for name, scale in _SCALES.items():
            allowed[name] = min(asked[name], self.widest[name], key=scale.index)
        if self.sandbox != "none" and settings.sandbox != "required":
            allowed["SANDBOX"] = "auto"
        if self._needs_people:
            attended = [c for c in settings.approval_channels if c not in _UNATTENDED_CHANNELS]
            allowed["APPROVAL_CHANNELS"] = ",".join(attended) or "cli"
        changed = {name: value for name, value in allowed.items() if value != asked[name]}
        return replace(
            settings,
            administrator=replace(self, overridden=tuple(f"{n}={asked[n]}" for n in changed)),
            **{name.lower(): PARSERS[name](value) for name, value in changed.items()},
        )

    def limit_policy(self, users: OperatorPolicy) -> OperatorPolicy:
        # An allow rule runs a command in any mode, which would undo a limit on the mode.
        keeps_allows = self.widest["APPROVAL_MODE"] == "trusted"
        rules = (rule for rule in users.rules if keeps_allows or rule.action != "allow")
        return replace(
            users,
            rules=(*self.policy.rules, *rules),
            secret_files=(*self.policy.secret_files, *users.secret_files),
            **{n: _common(getattr(users, n), getattr(self.policy, n)) for n in self.lists},
        )

    def check_sandbox(self, level: SandboxLevel, advice: str) -> None:
        if self.sandbox and _LEVELS.index(level) > _LEVELS.index(self.sandbox):
            raise BadInput(
                f"The administrator's policy ({self.path}) requires a {self.sandbox} sandbox, but "
                f"the level here is {level}, so nothing runs. {advice}"
            )

    @property
    def _needs_people(self) -> bool:
        asks = any(rule.action == "ask" for rule in self.policy.rules)
        return asks or self.widest != {"APPROVAL_MODE": "trusted", "ALLOW_NETWORK": "true"}


def read_administrator_policy(path: Path) -> AdministratorPolicy:
    keys, given, policy = read_policy(path, _AdministratorKeys, _with_true_home)
    lists = given.intersection(FileKeys.__struct_fields__) - {"rule", "secret_files"}
    if "readable" in lists and "writable" not in lists:
        # What a command may write, it may also read.
        lists, policy = lists | {"writable"}, replace(policy, writable=policy.readable)
    # A wider network would reach past the list of hosts.
    network = "listed" if "allowed_hosts" in lists else "true"
    if keys.max_network is not None:
        network = str(keys.max_network).lower()
    rules = (
        replace(
            rule,
            id=rule.id.replace("operator", "administrator"),
            reason=f"{rule.reason} The administrator set this rule.".lstrip(),
        )
        for rule in policy.rules
    )
    return AdministratorPolicy(
        path=path,
        policy=replace(policy, rules=tuple(rules)),
        lists=lists,
        widest={"APPROVAL_MODE": keys.max_mode, "ALLOW_NETWORK": network},
        sandbox=keys.require_sandbox,
    )


def _with_true_home(text: str) -> str:
    """`~` follows HOME, which the user sets. `~name` follows the system's list of users."""
    if text.strip() == "~" or text.strip().startswith("~/"):
        with suppress(KeyError):
            return f"~{pwd.getpwuid(os.getuid()).pw_name}{text.strip()[1:]}"
    return text


def _common(asked: tuple[Any, ...], limits: tuple[Any, ...]) -> tuple[Any, ...]:
    """Of a pair in which one holds the other, the narrower."""
    pairs = [(one, limit) for one in asked for limit in limits]
    narrower = [one for one, limit in pairs if _holds(limit, one)]
    narrower += [limit for one, limit in pairs if _holds(one, limit)]
    return tuple(dict.fromkeys(narrower))


def _holds(outer: Any, inner: Any) -> bool:
    if isinstance(outer, Path):
        return bool(inner.is_relative_to(outer))
    if isinstance(outer, HostPattern):
        has_port = inner.port == outer.port or (outer.port is None and inner.port in WEB_PORTS)
        is_below = outer.host.startswith("*") and inner.host.endswith(outer.host[1:])
        return has_port and (inner.host == outer.host or is_below)
    return bool(outer == inner)
