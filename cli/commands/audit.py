"""Commands that check the ledger and read it back."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cli import context
from cli.filters import with_filters
from cli.terminal.output import JsonFlag, print_json, say
from cli.terminal.progress import progress_bar
from ledger.errors import BadInput, LedgerUnavailable
from ledger.files import read_user_text
from ledger.format.checkpoint import MAX_NOTE_BYTES, BadCheckpoint, VerifierKey, parse_note
from ledger.store import signing
from ledger.store.reader import Reader, no_ledger, reading
from ledger.text import visible
from projections.query.filters import Filters

if TYPE_CHECKING:
    from ledger.config.policy_file import OperatorPolicy
    from projections.verification.verifier import Report

AtOption = Annotated[
    int | None,
    typer.Option("--at", min=0, metavar="INDEX", help="The plans as they stood after this event."),
]
PolicyOption = Annotated[
    Path | None,
    typer.Option(
        "--policy", metavar="FILE", help="Only the plans that this policy would judge differently."
    ),
]
QuietFlag = Annotated[bool, typer.Option("--quiet", "-q", help="Print only the summary.")]
AgainstOption = Annotated[
    str | None,
    typer.Option(
        "--against",
        metavar="CHECKPOINT",
        help="A file with what `ledger checkpoint` once printed. The ledger must extend it.",
    ),
]


@with_filters
def replay(
    at: AtOption = None,
    policy: PolicyOption = None,
    quiet: QuietFlag = False,
    as_json: JsonFlag = False,
    *,
    filters: Filters,
) -> None:
    """Verify the ledger, then tell what was asked, what policy said, who approved, how it ended.

    On a damaged ledger, shows the sound part and exits with 1. --json prints one plan a line.

    Example: term-mcp ledger replay --since yesterday --status blocked,denied
    """
    from cli.terminal.verification_text import print_replay
    from projections.query.replay import open_replay

    home, other_policy = context.settings().term_mcp_home, policy_to_try(policy)
    with ExitStack() as stack:
        with _no_verdict_if_unavailable(), progress_bar("Verifying") as bar:
            verified = stack.enter_context(open_replay(home, bar))
        _require_events(verified.report, home)
        print_replay(verified, filters, at=at, policy=other_policy, quiet=quiet, as_json=as_json)


def verify(against: AgainstOption = None, as_json: JsonFlag = False) -> None:
    """Check every event, output and checkpoint. Exits with 1 and names the first bad event.

    Example: term-mcp ledger verify --against monday.checkpoint
    """
    from cli.terminal.verification_text import print_verification
    from projections.verification.verifier import verify_ledger

    home, kept = context.settings().term_mcp_home, kept_checkpoint(against)
    with _no_verdict_if_unavailable(), progress_bar("Verifying") as bar:
        report = verify_ledger(home, against=kept, progress=bar)
    _require_events(report, home)
    print_verification(report, as_json=as_json)


def checkpoint(as_json: JsonFlag = False) -> None:
    """Sign everything recorded so far and print the checkpoint. Keep it on another machine.

    Example: term-mcp ledger checkpoint > monday.checkpoint
    """
    from projections.verification.signed_ledger import sign_all

    home = context.settings().term_mcp_home
    with reading(home) as reader:
        verifier = _verifier_key(reader)
        if (note := sign_all(reader.home)) is None:
            signing.last_signed(reader, verifier)
            note = reader.note()
            say("This copy cannot be signed, so this is the newest checkpoint that it holds.")
    if as_json:
        origin, size, root = note.split("\n")[:3]
        print_json({"origin": origin, "size": int(size), "root": root, "note": note})
    else:
        sys.stdout.buffer.write(note.encode())


def key(as_json: JsonFlag = False) -> None:
    """Print the public key with which anyone can verify this ledger's checkpoints and bundles.

    Example: term-mcp ledger key
    """
    with reading(context.settings().term_mcp_home) as reader:
        verifier = _verifier_key(reader)
    if as_json:
        print_json({"origin": verifier.origin, "key": str(verifier)})
    else:
        print(visible(str(verifier)))


def policy_to_try(path: Path | None) -> "OperatorPolicy | None":
    from ledger.config.policy_file import read_operator_policy

    return None if path is None else read_operator_policy(Path(os.path.expanduser(path)))


def kept_checkpoint(given: str | None) -> str | None:
    """From a file, or from the note itself, as `"$(cat FILE)"` gives it."""
    if given is None:
        return None
    is_note = "\n" in given
    path = Path(os.path.expanduser("/dev/stdin" if given == "-" else given))
    text = given if is_note else read_user_text(path, "checkpoint", MAX_NOTE_BYTES)
    # An editor or a mail program may change the ends of lines, which no note's meaning rests on.
    lines = re.split(r"\r\n?|\n", text.strip(" \t\r\n"))
    note = "".join(line.strip(" \t\xa0") + "\n" for line in lines)
    try:
        parse_note(note)
    except BadCheckpoint as fault:
        raise BadInput(
            f"{'The text after --against' if is_note else path} {fault}. "
            "Give a file with all five lines that `term-mcp ledger checkpoint` printed."
        ) from fault
    return note


def _verifier_key(reader: Reader) -> VerifierKey:
    from projections.verification.signed_ledger import trusted_key

    if not (reader.size() or reader.home.checkpoint.exists()):
        raise no_ledger(reader.home.path)
    return trusted_key(reader)


def _require_events(report: "Report", home: Path) -> None:
    if report.ok and not report.events:
        raise no_ledger(home)


@contextmanager
def _no_verdict_if_unavailable() -> Iterator[None]:
    """Exit 1 tells a script that the ledger is damaged, so a full disk or a lock gives 2."""
    try:
        yield
    except LedgerUnavailable as cause:
        raise BadInput(f"Nothing was verified, which is no sign of damage. {cause}") from cause
