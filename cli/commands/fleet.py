"""Commands for the team mirror. Each imports psycopg only once it runs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec import to_builtins

from cli import context
from cli.commands.audit import AgainstOption, AtOption, QuietFlag, kept_checkpoint
from cli.filters import with_filters
from cli.terminal.output import BOLD, JsonFlag, paint, print_json, say, uses_colour
from cli.terminal.progress import progress_bar
from ledger.errors import BadInput, LedgerDamaged, NotFound, Problem
from ledger.format.checkpoint import parse_note
from ledger.store.reader import no_ledger
from ledger.text import visible
from projections.display.amounts import counted
from projections.display.times import duration_ms
from projections.query.filters import Filters

if TYPE_CHECKING:
    from projections.mirror.connection import Mirror
    from projections.mirror.fleet import Mirrored
    from projections.query.replay import Replay

Url = Annotated[str, typer.Argument(metavar="URL", help="postgresql://USER@HOST/DATABASE")]
LedgerOption = Annotated[
    str | None,
    typer.Option("--ledger", metavar="NAME", help="Only this role's ledgers, or this origin."),
]


def push(
    url: Url,
    follow: Annotated[bool, typer.Option("--follow", help="Keep pushing, past outages.")] = False,
    interval: Annotated[
        str, typer.Option(metavar="TIME", help="With --follow, the least time between pushes.")
    ] = "2s",
    with_private: Annotated[
        bool, typer.Option("--with-private", help="Also send commands, paths and actors.")
    ] = False,
    schema_only: Annotated[
        bool, typer.Option("--schema-only", help="Create or upgrade the tables; push nothing.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Send this ledger's new signed events to a mirror. Exits with 1 if it is not an extension.

    Example: term-mcp ledger push postgresql://laptop_7@db.example.com/audit --follow
    """
    from projections.mirror import push as pushing
    from projections.mirror.follow import follow as keep_pushing

    if schema_only:
        created = pushing.set_up(url)
        if as_json:
            return print_json({"created": created})
        return print("Created the mirror." if created else "The mirror exists, and is up to date.")
    home, interval_s = context.settings().term_mcp_home, duration_ms(interval) / 1000
    is_first = True

    def push_once() -> None:
        nonlocal is_first
        with progress_bar("Pushing") as bar:
            pushed = pushing.push(home, url, with_private=with_private, progress=bar)
        if pushed is None and not follow:
            raise no_ledger(home)
        if is_first and pushed is None:
            say(visible(f"Nothing is recorded in {home} yet, so there is nothing to push."))
        if is_first and pushed and pushed.can_rewrite:
            say("This role can change the mirror's tables. For a witness, push as a machine role.")
        if as_json:
            print_json(pushed or pushing.Pushed())
        elif pushed and (is_first or pushed.events or pushed.private_bodies):
            bodies = f" and {pushed.private_bodies:,} private bodies" if with_private else ""
            held = f"The mirror holds {pushed.size:,} of {pushed.origin}."
            print(f"Pushed {counted(pushed.events, 'event')}{bodies}. {held}")
        sys.stdout.flush()
        is_first = False

    if follow:
        keep_pushing(home, push_once, interval_s, lambda warning: say(visible(warning)))
    return push_once()


def status(url: Url, only: LedgerOption = None, as_json: JsonFlag = False) -> None:
    """List each ledger in a mirror with its size, its last push and any refused pushes.

    Warns of machines that lately ran without a full sandbox or the administrator's policy.

    Example: term-mcp fleet status postgresql://auditor@db.example.com/audit
    """
    with _fleet(url, only) as (mirror, ledgers):
        from projections.mirror.conduct import RECENT_DAYS, add_conduct

        has_policy = add_conduct(mirror, ledgers)
        if as_json:
            rows = to_builtins(ledgers)
            print_json([{name: row[name] for name in row if name != "id"} for row in rows])
        elif ledgers:
            print("\n".join(_table(ledgers)))
            if not has_policy and any(ledger.recent_runs["all"] for ledger in ledgers):
                print(f"No run of the last {RECENT_DAYS} days had an administrator's policy.")


def verify(
    url: Url, only: LedgerOption = None, against: AgainstOption = None, as_json: JsonFlag = False
) -> None:
    """Check every event and checkpoint in a mirror. Exits with 1 if any ledger fails.

    Example: term-mcp fleet verify postgresql://auditor@db.example.com/audit
    """
    from cli.terminal.verification_text import print_verification

    results, kept = [], kept_checkpoint(against)
    kept_origin = kept and parse_note(kept)[0].origin
    with _fleet(url, only) as (mirror, ledgers):
        if kept and not any(ledger.origin == kept_origin for ledger in ledgers):
            raise Problem(
                f"The kept checkpoint is of {kept_origin}, which is not among these ledgers. "
                "Either it was never pushed, or it was removed from the mirror."
            )
        if not ledgers:
            raise NotFound("Nothing was verified. Check the URL.")
        for ledger in ledgers:
            report = _audit(mirror, ledger, kept if ledger.origin == kept_origin else None).report
            results.append(_labels(ledger) | to_builtins(report) | {"warnings": ledger.warnings})
            if not as_json:
                print(_heading(ledger))
                with suppress(typer.Exit):
                    print_verification(report, as_json=False)
                print()
    failed = sum(not result["ok"] for result in results)
    if as_json:
        print_json({"ok": not failed, "ledgers": results})
    else:
        warned = sum(bool(result["warnings"]) for result in results)
        print(f"Ledgers: {len(results) - failed} verified, {failed} failed, {warned} with warnings")
    if failed:
        raise typer.Exit(1)


@with_filters
def replay(
    url: Url,
    only: LedgerOption = None,
    at: AtOption = None,
    public: Annotated[
        bool, typer.Option("--public", help="Neither check nor show private bodies.")
    ] = False,
    quiet: QuietFlag = False,
    as_json: JsonFlag = False,
    *,
    filters: Filters,
) -> None:
    """Verify each ledger in a mirror and tell its story, as `ledger replay` does.

    Example: term-mcp fleet replay postgresql://auditor@db.example.com/audit --status blocked
    """
    failed = False
    if public and filters.reads_private:
        raise BadInput(
            "--grep, --path, --host and --workspace read private bodies. Leave out --public."
        )
    with _fleet(url, only) as (mirror, ledgers):
        if at is not None and len(ledgers) > 1:
            raise BadInput("--at is an index in one ledger. Choose it with --ledger ORIGIN.")
        for ledger in ledgers:
            if filters.reads_private and (unseen := ledger.signed_size - ledger.private_size):
                ledger.warnings.append(
                    f"The filter cannot see into {unseen:,} events pushed without private bodies."
                )
            verified = _audit(mirror, ledger, with_bodies=not public)
            failed |= not verified.report.ok
            try:
                (_print_records if as_json else _print_story)(ledger, verified, filters, at, quiet)
            except LedgerDamaged as damage:
                # One machine's malformed body must not hide the machines after it.
                say(visible(f"{ledger.origin} cannot be replayed further: {damage}"))
                failed = True
    if failed:
        raise typer.Exit(1)


def _audit(
    mirror: "Mirror", ledger: "Mirrored", kept: str | None = None, with_bodies: bool = True
) -> "Replay":
    from projections.mirror.audit import audit

    with progress_bar("Verifying") as bar:
        return audit(mirror, ledger, against=kept, with_bodies=with_bodies, progress=bar)


@contextmanager
def _fleet(url: str, only: str | None) -> Iterator[tuple["Mirror", list["Mirrored"]]]:
    from projections.mirror.connection import snapshot
    from projections.mirror.fleet import mirrored_ledgers

    with snapshot(url) as mirror:
        if not (ledgers := mirrored_ledgers(mirror, only)):
            say("The mirror holds no ledger yet. `term-mcp ledger push URL` adds this machine's.")
        yield mirror, ledgers


def _print_story(
    ledger: "Mirrored", verified: "Replay", filters: Filters, at: int | None, quiet: bool
) -> None:
    from cli.terminal.verification_text import print_replay

    print(_heading(ledger), end="\n" if quiet else "\n\n")
    with suppress(typer.Exit):
        print_replay(verified, filters, at=at, quiet=quiet)
    print()


def _print_records(
    ledger: "Mirrored", verified: "Replay", filters: Filters, at: int | None, quiet: bool
) -> None:
    from cli.terminal.verification_text import print_plans

    labels, report = _labels(ledger), verified.report
    tally = print_plans(verified, filters, at=at, quiet=quiet, as_json=True, labels=labels)
    if quiet:
        print_json(labels | {"plans": tally.plans, "tally": tally, "verified": report})
    for remark in ledger.warnings + ([f"FAILED: {report.error}"] if report.error else []):
        say(visible(f"{ledger.machine} {ledger.origin}: {remark}"))


def _labels(ledger: "Mirrored") -> dict[str, object]:
    return {"machine": ledger.machine, "ledger": ledger.origin}


def _heading(ledger: "Mirrored") -> str:
    name = paint(visible(f"{ledger.machine}  {ledger.origin}"), BOLD, uses_colour(sys.stdout))
    return "\n".join([name, *_remarks(ledger)])


def _remarks(ledger: "Mirrored") -> Iterator[str]:
    if ledger.succeeds:
        yield f"  Succeeds {ledger.succeeds}."
    if ledger.succeeded_by:
        yield f"  Archived; succeeded by {ledger.succeeded_by}."
    yield from (f"  ! {visible(warning)}" for warning in ledger.warnings)


def _table(ledgers: list["Mirrored"]) -> Iterator[str]:
    width = max(len("MACHINE"), *(len(visible(ledger.machine)) for ledger in ledgers))
    line = f"{{:<{width}}}  {{:<41}}  {{:>10}}  {{:>10}}  {{:<19}}  {{:>5}}".format
    yield line("MACHINE", "LEDGER", "EVENTS", "PRIVATE", "LAST PUSH", "FORKS")
    for one in ledgers:
        sizes = f"{one.signed_size:,}", f"{one.private_size:,}"
        names = visible(one.machine), visible(one.origin)
        yield line(*names, *sizes, _local(one.last_push), len(one.forks))
        yield from _remarks(one)


def _local(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"
