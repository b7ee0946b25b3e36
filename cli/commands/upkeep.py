"""Commands that maintain the ledger."""

import os
import shlex
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from cli import context
from cli.terminal.confirm import YesFlag, confirm
from cli.terminal.output import JsonFlag, print_json
from cli.terminal.progress import progress_bar
from ledger.config.settings import Settings
from ledger.errors import LedgerUnavailable
from ledger.store.home import Home
from ledger.store.reader import no_ledger, reading
from ledger.text import visible
from ledger.upkeep import archive as archiving
from ledger.upkeep import deletion
from ledger.upkeep.backup import back_up
from projections.display.amounts import counted
from projections.display.status import iso_time
from projections.display.times import moment_ms
from projections.files.entries import entry_of
from projections.files.host_edit import find_stream
from projections.query import index


def rebuild(as_json: JsonFlag = False) -> None:
    """Build the index of plans, approvals and grants again from the ledger.

    Example: term-mcp ledger rebuild
    """
    path = context.settings().term_mcp_home
    with reading(path) as reader, progress_bar("Indexing") as bar:
        if not (events := reader.size()):
            raise no_ledger(path)
        plans = index.rebuild(reader, bar)
    summary = f"Rebuilt the index. Plans: {plans:,}. Events: {events:,}."
    _report(as_json, {"plans": plans, "events": events}, summary)


def backup(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    as_json: JsonFlag = False,
) -> None:
    """Copy the ledger, saved files, keys and settings to a folder. Servers can keep running.

    Example: term-mcp ledger backup ~/backups/term-mcp-january
    """
    path = context.settings().term_mcp_home
    folder = Path(os.path.expanduser(folder)).absolute()
    with progress_bar("Copying") as bar:
        events = back_up(path, folder, bar)
    home, copy, aside = (shlex.quote(str(p)) for p in (path, folder, f"{path}.replaced"))
    _report(
        as_json,
        {"folder": visible(str(folder)), "events": events},
        f"Backed up {events:,} events to {folder}.",
        "It holds the keys, all private text and saved files: keep it out of every workspace.",
        f"To check it: TERM_MCP_HOME={copy} term-mcp ledger verify",
        "To restore it, stop every term-mcp process, then:",
        f"  mv {home} {aside}",
        f"  cp -Rp {copy} {home}",
    )


def erase(
    plan_id: Annotated[str, typer.Argument(metavar="ID", help="A plan's id, or its beginning.")],
    yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Delete a closed plan's command, output and other private text. The ledger still verifies.

    Example: term-mcp ledger erase 3f2a9c1e
    """
    settings = context.settings()
    with context.history() as history:
        entry = entry_of(history.reader.stream(find_stream(history, plan_id)), is_proven=False)
    plan_id, noun = entry.id, "plan" if entry.kind in ("command", "undo") else "change"
    if entry.workspace:
        lost = "text, output and saved files" if entry.changed else "text and output"
        confirm(f"Erase the {lost} of {noun} {plan_id} ({entry.what[:80]}) for good?", yes)
    done = deletion.erase_from_files(settings.term_mcp_home, plan_id, context.operator())
    state = "was already" if done.was_erased_already else "is"
    unfinished, copies = done.unfinished, _copies_out_of_reach(settings)
    if done.contents_kept:
        kept = counted(done.contents_kept, "saved content")
        copies.insert(0, f"{kept} of it that a file or another entry of `term-mcp log` has too")
    _report(
        as_json,
        {
            "plan_id": plan_id,
            "index": done.index,
            "revoked_grants": done.revoked_grants,
            "complete": not unfinished,
            "out_of_reach": [visible(copy) for copy in copies],
        },
        f"{noun.capitalize()} {plan_id} {state} erased, as event {done.index} records.",
        *(f"Revoked the grant {name}, which was made from it." for name in done.revoked_grants),
        *([] if unfinished else ["The ledger's files no longer hold its text."]),
        "Erasing does not reach these. If the text was a secret, replace the secret.",
        *(f"  - {copy}" for copy in copies),
    )
    if unfinished:
        raise LedgerUnavailable(
            f"The ledger's files may still hold the text: {unfinished}, then run "
            f"`term-mcp ledger erase {plan_id}` again."
        )


def prune(
    before: Annotated[
        str, typer.Option("--before", metavar="TIME", help="90d, yesterday, a date or ISO 8601.")
    ],
    yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Delete output and saved files from before a time. Events and receipts stay.

    Example: term-mcp ledger prune --before 90d
    """
    before_ms = moment_ms(before, datetime.now())
    home = Home(context.settings().term_mcp_home)

    def confirm_if_any(found: deletion.Pruning) -> None:
        output, files = _pruned_amounts(found)
        if found.outputs.runs or files:
            also = f", and {files} that can then not be undone" if files else ""
            confirm(f"Delete {output} that ended before {iso_time(before_ms)}{also}?", yes)

    done = deletion.prune_from_files(home.path, before_ms, context.operator(), confirm_if_any)
    old, expiry, unfinished = done.outputs, done.contents, done.unfinished
    output, files = _pruned_amounts(done)
    database_bytes = home.database.stat().st_size
    _report(
        as_json,
        {
            "runs": old.runs,
            "output_bytes": old.size_bytes,
            "database_bytes": database_bytes,
            "changes": expiry.manifests,
            "saved_bytes": expiry.size_bytes,
            "complete": not unfinished,
        },
        f"Deleted {output}." if old.runs else "No stored output is that old.",
        *([f"Deleted {files}."] if files else []),
        f"The database takes {database_bytes:,} bytes.",
    )
    if unfinished:
        raise LedgerUnavailable(
            f"New events reuse the space, but the disk did not get it back: {unfinished}, then "
            "prune again. Or restore a backup made on another disk, which is compact."
        )


def archive(yes: YesFlag = False, as_json: JsonFlag = False) -> None:
    """Set the ledger aside, even a damaged one, and start a new one with new keys.

    Example: term-mcp ledger archive
    """
    home = Home(context.settings().term_mcp_home)
    archiving.check_archivable(home)
    if not home.archiving.exists():
        confirm(f"Set the ledger in {home.path} aside and start a new one with new keys?", yes)
    folder = archiving.archive(home.path)
    with reading(home.path) as reader:
        first = reader.genesis()
    _report(
        as_json,
        {"folder": visible(str(folder)), "key": first.key, "previous": first.previous},
        f"The old ledger and its keys are in {folder}.",
        f"To read it: TERM_MCP_HOME={shlex.quote(str(folder))} term-mcp ledger verify",
        f"The new ledger cites {first.previous[0]} at {first.previous[1]:,} events."
        if first.previous
        else "No checkpoint of the old ledger could be read, so the new one cites none.",
        "Waiting plans and remembered approvals stayed with the old one.",
        f"Give the new key to whoever verifies your exports: {first.key}",
    )


def _pruned_amounts(pruning: deletion.Pruning) -> tuple[str, str]:
    """Of output and of saved files, in words. The second is empty where there are none."""
    old, expiry = pruning.outputs, pruning.contents
    files = f"{expiry.size_bytes:,} bytes of files saved for {counted(expiry.manifests, 'change')}"
    return (
        f"{old.size_bytes:,} bytes of output from {counted(old.runs, 'run')}",
        files if expiry.manifests or expiry.idle_workspaces else "",
    )


def _copies_out_of_reach(settings: Settings) -> list[str]:
    archives = Home(settings.term_mcp_home).archives
    return [
        "other plans that hold the same text; `term-mcp ledger replay --grep` finds commands",
        f"the AUDIT_LOG {settings.audit_log or 'of any server that sets one'}",
        "backups, and exports that are not share-safe",
        *([f"the archived ledgers in {archives}"] if archives.exists() else []),
        "a mirror that got private bodies, until the next `term-mcp ledger push`",
        "what the agent and its host kept, and the disk's own snapshots and freed blocks",
    ]


def _report(as_json: bool, facts: dict[str, object], *lines: str) -> None:
    if as_json:
        print_json(facts)
    else:
        print("\n".join(map(visible, lines)))
