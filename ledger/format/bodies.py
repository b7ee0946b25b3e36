"""Private bodies: everything that names a person, a path, a host or a command.

Each is stored with a fresh salt, so its digest in the public body gives nothing away.
"""

from msgspec import Struct

from ledger.format.output import Changes, StreamDigest
from ledger.format.vocabulary import ConnectionResult, Kind


class Private(Struct, frozen=True, kw_only=True, omit_defaults=True):
    # 16 random bytes in hex, set when the event is appended.
    salt: str = ""


class Act(Private, frozen=True, kw_only=True):
    actor: str
    reason: str = ""


class SettingsInForce(Private, frozen=True, kw_only=True):
    settings: dict[str, str]
    policy: str = ""
    administrator_policy: str = ""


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


class UndoTerms(Struct, frozen=True, omit_defaults=True):
    """What an undo takes back."""

    # The streams that hold the manifests.
    entries: tuple[str, ...]
    # Files, folders or globs, relative to the workspace. With none, every path.
    paths: tuple[str, ...] = ()
    force: bool = False


class Draft(Private, frozen=True, kw_only=True):
    command: str
    cwd: str
    workspace: str
    # Zero for a background run with no limit.
    timeout_ms: int
    max_output_bytes: int
    stdin: str = ""
    literal_globs: bool = False
    # The text above is not what would run: only the planner's memory has that.
    redacted: bool = False
    # Where the plan's network is limited: the patterns that were in force.
    allowed_hosts: tuple[str, ...] = ()
    # If set, no process runs, and the command is only a name for this.
    undo: UndoTerms | None = None
    # Each requires the feature of its name.
    background: bool = False
    interactive: bool = False


class Stage(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One argv, with the facts that its verdict rests on."""

    argv: tuple[str, ...]
    kind: Kind
    rule: str
    program: str = ""
    # Absolute, with links followed.
    paths: tuple[str, ...] = ()
    # Positions in `paths` of those that it writes or merely mentions, which may be secret files.
    unread: tuple[int, ...] = ()
    # Set where only a path made it blocked: the class it has once the operator allows that path.
    kind_but_for_paths: Kind | None = None
    # Positions in `argv` of the words that stand as they were typed, to be expanded later.
    patterns: tuple[int, ...] = ()
    # Those among them that may become any text, unlike a glob.
    computed: tuple[int, ...] = ()


def written_paths(stages: tuple[Stage, ...]) -> list[str]:
    """The files and folders that its programs are known to change. git's only point at work."""
    writers = (stage for stage in stages if stage.kind == "write" and stage.rule != "git.write")
    return list(dict.fromkeys(stage.paths[at] for stage in writers for at in stage.unread))


class StageEnd(Struct, frozen=True):
    """A program that ran, with its arguments after expansion. -N is death by signal N."""

    argv: tuple[str, ...]
    cwd: str
    exit_code: int


class Ruling(Private, frozen=True, kw_only=True):
    rule: str
    reasons: tuple[str, ...]
    words: tuple[str, ...]
    stages: tuple[Stage, ...]


class Input(Private, frozen=True, kw_only=True):
    """What is typed into an interactive run."""

    actor: str
    text: str
    # The text is followed by the key that ends the input.
    eof: bool = False
    # As in a Draft.
    redacted: bool = False
    # The last line that the run had printed, without which a `y` would mean nothing.
    prompt: str = ""


class HeredocWrite(Struct, frozen=True, kw_only=True, omit_defaults=True):
    # The position of the heredoc among the Ruling's stages.
    stage: int
    # Relative to the workspace.
    path: str
    is_new: bool = False
    # The hunks of a unified diff against the file as it was at planning.
    diff: str = ""


class Forecast(Private, frozen=True, kw_only=True):
    """What planning found out for the approver. Release 0.1.0 left it empty."""

    # The positions of the stages that need the approval.
    asking: tuple[int, ...] = ()
    saves_files: bool = False
    # Paths that it names and would write, and that no undo could restore.
    not_saved: tuple[str, ...] = ()
    heredocs: tuple[HeredocWrite, ...] = ()
    # The command without the texts of those heredocs.
    short_command: str = ""
    # The positions of the stages that do nothing but write one of those heredocs to a saved file.
    edits: tuple[int, ...] = ()


class Question(Private, frozen=True, kw_only=True):
    # For a connection, its host and port.
    subject: str = ""
    input: Input | None = None


class Endpoint(Private, frozen=True, kw_only=True):
    host: str
    port: int
    # Several runs were under way, and the kernel no longer knew which of them had connected.
    uncertain: bool = False


class Destination(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A run's connections to one host and port that had the same result."""

    # `*`, with port 0, sums up those past the limit of a list.
    host: str
    port: int
    result: ConnectionResult
    connections: int
    sent_bytes: int = 0
    received_bytes: int = 0
    # As in an Endpoint.
    uncertain: bool = False


class Outcome(Private, frozen=True, kw_only=True):
    stages: tuple[StageEnd, ...] = ()
    stdout: StreamDigest | None = None
    stderr: StreamDigest | None = None
    reasons: tuple[str, ...] = ()
    changes: Changes | None = None
    destinations: tuple[Destination, ...] = ()
