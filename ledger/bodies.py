"""Private bodies: everything that names a person, a path, a host or a command.

Each is stored with a fresh salt, so its digest in the public body gives nothing away.
"""

from msgspec import Struct

from ledger.output import Changes, StreamDigest
from ledger.policy.decision import Stage, StageEnd


class Private(Struct, frozen=True, kw_only=True, omit_defaults=True):
    # 16 random bytes in hex, set when the event is appended.
    salt: str = ""


class Act(Private, frozen=True, kw_only=True):
    actor: str
    reason: str = ""


class SettingsInForce(Private, frozen=True, kw_only=True):
    settings: dict[str, str]
    policy: str = ""


class SessionPlace(Private, frozen=True, kw_only=True):
    actor: str
    workspace: str


class Origin(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a command was run for, when that is a recipe or a resource."""

    recipe_id: str = ""
    recipe_sha256: str = ""
    resource: str = ""


class Intent(Private, frozen=True, kw_only=True):
    actor: str
    why: str = ""
    origin: Origin | None = None


class Draft(Private, frozen=True, kw_only=True):
    command: str
    cwd: str
    workspace: str
    timeout_ms: int
    max_output_bytes: int
    stdin: str = ""
    literal_globs: bool = False
    # The text above is not what would run: only the planner's memory has that.
    redacted: bool = False


class Ruling(Private, frozen=True, kw_only=True):
    rule: str
    reasons: tuple[str, ...]
    words: tuple[str, ...]
    stages: tuple[Stage, ...]


class Outcome(Private, frozen=True, kw_only=True):
    stages: tuple[StageEnd, ...] = ()
    stdout: StreamDigest | None = None
    stderr: StreamDigest | None = None
    reasons: tuple[str, ...] = ()
    changes: Changes | None = None
