"""`log`, `diff` and `undo`: what happened in the workspace, and taking it back."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from cli import context
from cli.filters import with_filters
from cli.terminal.confirm import YesFlag, confirm
from cli.terminal.output import JsonFlag, print_json, say, uses_colour
from cli.terminal.pager import page
from cli.terminal.progress import progress_bar
from ledger.config.settings import Settings
from ledger.errors import Problem
from ledger.files import within
from ledger.store.home import Home
from ledger.text import first_few, visible
from ledger.workspace.lost import has_lost_changes, left_out
from ledger.workspace.store import saved_files
from projections.display.status import ending_reasons
from projections.files.choice import Choice, choose
from projections.files.entries import WorkspaceTimeline, open_timeline
from projections.query.filters import Filters, parse_filters

_PATHS_SHOWN = 3

EntryId = Annotated[
    str | None, typer.Argument(metavar="[ID]", help="An id from `term-mcp log`, or its beginning.")
]
Since = Annotated[
    str | None, typer.Option(metavar="TIME", help="Everything from then on: 20m, today, a date.")
]
InSession = Annotated[str | None, typer.Option(metavar="ID", help="Everything in that session.")]
OnlyPath = Annotated[
    str | None, typer.Option("--path", metavar="PATH", help="Only this file, folder or glob.")
]


@with_filters
def log(
    writes: Annotated[bool, typer.Option("--writes", help="Only what changed files.")] = False,
    limit: Annotated[
        int, typer.Option("--limit", "-n", metavar="N", min=0, help="How many. 0 shows all.")
    ] = 50,
    as_json: JsonFlag = False,
    *,
    filters: Filters,
) -> None:
    """List this workspace's commands, edits, undos and outside changes, newest first.

    Example: term-mcp log --since today --writes
    """
    from cli.terminal.history_text import log_lines

    with _timeline(filters.workspace) as (timeline, settings):
        if not (filters.plan or filters.workspace):
            _point_out_workspaces(timeline, settings.workspace_root)
        if not filters.plan:
            filters = replace(filters, workspace=str(settings.workspace_root))
        entries = list(islice(timeline.entries(filters, only_writes=writes), limit or None))
    if as_json:
        for entry in entries:
            print_json(entry.record(filters))
    elif not entries:
        say(f"Nothing on record for {visible(str(settings.workspace_root))} matches.")
    elif sys.stdout.isatty():
        page(log_lines(entries, filters, colour=uses_colour(sys.stdout)))
    else:
        print("\n".join(log_lines(entries, filters, colour=False)))


def diff(
    entry_id: EntryId = None,
    since: Since = None,
    session: InSession = None,
    path: OnlyPath = None,
    stat: Annotated[bool, typer.Option("--stat", help="One line for each file.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show what an entry changed, or the net change of several. By default, the newest change.

    Example: term-mcp diff --since 1h
    """
    from cli.terminal import diff_text
    from projections.files.diffs import net_changes, patch_of

    choice, settings = _choose(entry_id, since, session, path, to_undo=False)
    with saved_files(Home(settings.term_mcp_home)) as store:
        changes = net_changes(choice.entries, store, choice.paths)
        patches = ((change, patch_of(change, store)) for change in changes.files)
        if as_json:
            return print_json(diff_text.as_json(changes, patches, with_text=not stat))
        if changes.is_empty:
            return say("No change on record matches. `term-mcp log --writes` lists them.")
        if stat:
            print("\n".join(diff_text.stat_lines(changes, patches)))
        elif sys.stdout.isatty():
            page(diff_text.terminal_lines(changes, patches, colour=uses_colour(sys.stdout)))
        else:
            sys.stdout.buffer.writelines(diff_text.patch_bytes(changes, patches))
    return None


def undo(
    entry_id: EntryId = None,
    since: Since = None,
    session: InSession = None,
    path: OnlyPath = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what it would do.")] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Save a file that has changed since, and go on.")
    ] = False,
    yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Take changes back. By default, the newest that a command, edit or undo made here.

    Example: term-mcp undo --since 20m
    """
    from cli.terminal.history_text import undo_json, undo_lines
    from ledger.engine.history.personal_undo import open_undo

    choice, settings = _choose(entry_id, since, session, path, to_undo=True)
    choice.require_changes()
    with open_undo(settings, choice.undo_terms(force=force)) as personal:
        preview, story = personal.preview(), None
        try:
            for line in undo_lines(choice, preview, force=force):
                print(line, file=sys.stderr if as_json else sys.stdout, flush=True)
            if not (entry_id or since or session) and choice.entries[-1].kind == "undo":
                say("That is itself an undo. To go further back, give an id or --since.")
            personal.check(preview)
            if preview.plan.steps and not dry_run:
                confirm("Undo this?", yes)
                story = personal.run(context.operator())
        finally:
            if as_json:
                print_json(undo_json(choice, preview, story))
    if story and story.plan.status != "succeeded":
        raise Problem(" ".join(ending_reasons(story)))
    if story:
        say(f"Undone. `term-mcp undo {story.plan.id[:8]}` takes that back.")
    elif not preview.plan.steps and (preview.plan.left or preview.rebuilt):
        raise Problem("None of it can be undone. Nothing was changed.")
    elif not preview.plan.steps:
        say("Everything is as it was already.")


@contextmanager
def _timeline(
    workspace: str | None, *, must_be_whole: bool = False
) -> Iterator[tuple[WorkspaceTimeline, Settings]]:
    """The settings name the workspace that is meant, with what dead processes left recorded."""
    settings = replace(context.settings(), workspace_root=_workspace(workspace))
    _recover(settings, must_be_whole=must_be_whole)
    with progress_bar("Indexing") as bar, open_timeline(settings.term_mcp_home, bar) as timeline:
        yield timeline, settings


def _workspace(named: str | None) -> Path:
    root = Path(named) if named else context.settings().workspace_root
    if named or root != Path.cwd():
        return root
    with context.history() as history:
        return history.workspace_around(root)


def _point_out_workspaces(timeline: WorkspaceTimeline, root: Path) -> None:
    """Each folder that an agent starts in has a history of its own, which is easy to miss."""
    if timeline.history is None:
        return
    if root != context.settings().workspace_root:
        say(f"This folder is in the workspace {visible(str(root))}.")
    here, recent = str(root), timeline.history.recent_workspaces()
    nested = [
        path for path in recent if path != here and (within(path, here) or within(here, path))
    ]
    if nested:
        say(f"Work that began in another folder is not included: {_few(nested)}. Run this there.")
    elif recent and here not in recent:
        say(f"Nothing ran here lately. Recent workspaces: {_few(recent)}.")


def _few(paths: list[str]) -> str:
    return visible(first_few(paths, _PATHS_SHOWN))


def _recover(settings: Settings, *, must_be_whole: bool = False) -> bool:
    if not has_lost_changes(Home(settings.term_mcp_home), str(settings.workspace_root)):
        return False
    from ledger.engine.history.personal_undo import recover

    try:
        recover(settings)
    except Problem as problem:
        if must_be_whole:
            raise
        say(left_out(problem))
        return False
    return True


def _choose(
    entry_id: str | None, since: str | None, session: str | None, path: str | None, *, to_undo: bool
) -> tuple[Choice, Settings]:
    if path and os.path.lexists(path):
        # `--path .` in a subfolder must not also mean the whole workspace.
        here = os.path.abspath(path)
        path = here if within(here, str(_workspace(None))) else path
    filters = replace(parse_filters(since=since, session=session, path=path), typed_in=os.getcwd())
    # An undo of the newest change, or of a range, would pass over what is not on record.
    with _timeline(None, must_be_whole=to_undo and entry_id is None) as (timeline, settings):
        if entry_id is None:
            _point_out_workspaces(timeline, settings.workspace_root)
        filters = replace(filters, workspace=str(settings.workspace_root))
        choice = choose(timeline, entry_id, filters, to_undo=to_undo)
    settings = replace(settings, workspace_root=Path(choice.workspace))
    if entry_id and choice.workspace != filters.workspace and _recover(settings):
        with open_timeline(settings.term_mcp_home) as timeline:
            choice = choose(timeline, entry_id, filters, to_undo=to_undo)
    return choice, settings
