"""`export` and `verify`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO, cast

import typer

from cli import context
from cli.filters import with_filters
from cli.terminal.input_file import input_file
from cli.terminal.output import EscapedJson, JsonFlag, print_json, say
from cli.terminal.progress import progress_bar
from ledger.errors import BadInput
from ledger.files import read_user_text
from ledger.format.checkpoint import VerifierKey
from ledger.store.reader import reading
from ledger.store.signing import load_signer
from ledger.text import visible
from projections.display.amounts import counted
from projections.exports.destination import export_file
from projections.exports.formats import Format, write_export
from projections.query.filters import Filters

if TYPE_CHECKING:
    from projections.exports.bundle_check import BundleReport

_MAX_KEY_FILE_BYTES = 4096
_BY_ENDING: dict[str, Format] = {".csv": "csv", ".html": "html"}


@with_filters
def export(
    share_safe: Annotated[
        bool, typer.Option("--share-safe", help="Leave out commands, paths, names and output.")
    ] = False,
    form: Annotated[
        Format | None,
        typer.Option("--format", case_sensitive=False, help="Default: receipts, or as -o ends."),
    ] = None,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="Replaced whole, with mode 0600.")
    ] = "-",
    *,
    filters: Filters,
) -> None:
    """Export receipts, a bundle with proofs, a spreadsheet or a report.

    Everything exported is first checked against the signed checkpoint.

    Example: term-mcp export --share-safe --format bundle --since 7d -o week.jsonl
    """
    home = context.settings().term_mcp_home
    form = form or _BY_ENDING.get(Path(output).suffix.lower(), "receipts")
    with (
        export_file(output, home) as out,
        progress_bar("Exporting", enabled=not out.isatty()) as bar,
    ):
        is_json_on_screen = out.isatty() and form in ("receipts", "bundle")
        target = cast(BinaryIO, EscapedJson(out)) if is_json_on_screen else out
        done = write_export(home, target, form, filters, share_safe=share_safe, progress=bar)
    if done.unsigned_events:
        say(f"Left out: {counted(done.unsigned_events, 'event')} not yet signed.")
    if not (done.plans or done.edits):
        say(f"No {'closed ' if form == 'receipts' else ''}plan was found to export.")
    elif output != "-":
        what = "receipt" if form == "receipts" else "plan"
        edits = f" and {counted(done.edits, 'edit')}" if done.edits else ""
        say(f"Wrote {counted(done.plans, what)}{edits} to {visible(output)}.")


def verify(
    bundle: Annotated[str, typer.Argument(metavar="BUNDLE", help="A bundle, or - for stdin.")],
    key: Annotated[
        str | None,
        typer.Option(
            metavar="VERIFIER_KEY",
            help="The key to trust, or a file that holds it. Default: this machine's own.",
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check a bundle offline: its signature, proofs, lifecycle and receipts.

    The ledger's owner gets the key from `term-mcp ledger key`. The one inside the bundle is
    never trusted.

    Example: term-mcp verify week.jsonl --key verifier.key
    """
    from projections.exports.bundle_check import check_bundle

    with input_file(bundle, "bundle") as file, progress_bar("Verifying") as bar:
        trusted = _own_key() if key is None else _given_key(key)
        size = os.fstat(file.fileno()).st_size if file.seekable() else 0
        report = check_bundle(file, trusted, lambda: bar(file.tell(), size) if size else None)
    if as_json:
        print_json(report)
    elif report.ok:
        print(*_verified_lines(report), sep="\n")
    else:
        print(f"FAILED at line {report.line}. {visible(report.error or '')}")
        print("Nothing in this bundle is proven.")
    if key is None:
        say("This was checked against this machine's own key. For another's bundle, give --key.")
    sys.exit(0 if report.ok else 1)


def _verified_lines(report: "BundleReport") -> list[str]:
    lines = [
        f"Verified {counted(report.events, 'event')} and {counted(report.plans, 'plan')}, "
        f"{'share-safe' if report.share_safe else 'with their private bodies'}.",
        f"Ledger:     {visible(report.origin or '')}",
        f"Checkpoint: {report.checkpoint_size:,} events, root {report.checkpoint_root}",
        f"Receipts:   {report.receipts:,} recomputed from the proven events. "
        "Their HMAC is not what was checked.",
    ]
    if report.complete:
        lines.append("Coverage:   complete. It holds every event that the checkpoint covers.")
    else:
        lines.append(
            "Coverage:   a selection. These events stand in the ledger, but nothing shows that "
            "other plans, even ones that match the same filters, were not left out."
        )
    if report.unfinished_plans:
        caveat = "" if report.complete else " Their later events may have been left out."
        lines.append(f"Unfinished: {counted(report.unfinished_plans, 'plan')}.{caveat}")
    if report.unknown_events:
        unknown = counted(report.unknown_events, "event")
        lines.append(f"Unknown:    {unknown} from a newer term-mcp, proven but not understood.")
    lines.append(
        "Not shown:  anything after this checkpoint, or that the key's holder never rewrote "
        "history. Only a checkpoint kept elsewhere shows that."
    )
    return lines


def _own_key() -> VerifierKey:
    with reading(context.settings().term_mcp_home) as reader:
        if not reader.size():
            raise BadInput(
                "This machine has no ledger, so there is no key to trust. Get the key from the "
                "bundle's owner (`term-mcp ledger key`) and pass it as --key."
            )
        return load_signer(reader).key


def _given_key(text: str) -> VerifierKey:
    path = Path(os.path.expanduser(text))
    try:
        return VerifierKey.parse(text.strip())
    except ValueError:
        held = read_user_text(path, "key", _MAX_KEY_FILE_BYTES) if os.path.exists(path) else ""
    try:
        return VerifierKey.parse(held.strip())
    except ValueError:
        raise BadInput(
            "--key is neither a verifier key nor a file that holds one. A key is one line, "
            "term-mcp/ORIGIN+ID+KEY, as `term-mcp ledger key` prints it."
        ) from None
