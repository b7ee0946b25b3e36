"""Printing a replay or a verification, whether of this ledger or of a mirror."""

import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TextIO

import typer

from cli.terminal.output import GREEN, RED, paint, print_json, uses_colour
from cli.terminal.progress import progress_bar
from cli.terminal.timeline import Timeline
from ledger.text import visible
from projections.display.amounts import counted
from projections.display.plan_json import plan_record
from projections.files.entries import HistoryEntry
from projections.files.host_edit import edit_record
from projections.query.filters import Filters
from projections.query.replay import Replay
from projections.query.tally import Tally
from projections.verification.verifier import Report

if TYPE_CHECKING:
    from ledger.config.policy_file import OperatorPolicy
    from projections.query.policy_replay import Difference, PolicyReplay

_VERDICTS = {"run": "run unasked", "ask": "need approval", "block": "be blocked"}
_RECORDED = {"run": "was cleared to run", "ask": "needed approval", "block": "was blocked"}
_TYPES_LISTED = 8
_STAGES_LISTED = 4
_ONLY_POSSIBLE = "It possibly changed that path: 0.1.0 recorded only a count for the folder."

# A label and a line.
Fact = tuple[str, str]


def print_verification(report: Report, *, as_json: bool) -> None:
    """Exits with 1 if it failed."""
    if as_json:
        print_json(report)
    else:
        _print_facts(_report_facts(report), sys.stdout)
    if not report.ok:
        raise typer.Exit(1)


def print_replay(
    replay: Replay,
    filters: Filters,
    *,
    at: int | None = None,
    policy: "OperatorPolicy | None" = None,
    quiet: bool = False,
    as_json: bool = False,
) -> None:
    """The plans, then a summary. Exits with 1 if the ledger is damaged."""
    report, rejudging = replay.report, None
    if policy:
        from projections.query.policy_replay import PolicyReplay

        rejudging = PolicyReplay(replay, policy)
    tally = print_plans(replay, filters, at=at, rejudging=rejudging, quiet=quiet, as_json=as_json)
    if as_json and quiet:
        judged = rejudging and rejudging.counts
        print_json({"plans": tally.plans, "tally": tally, "policy": judged, "verified": report})
    else:
        stream = sys.stderr if as_json else sys.stdout
        sys.stdout.flush()
        if not (report.ok or quiet or as_json):
            mark = f"━━━ Trust ends here, before event {report.index} ━━━"
            print(paint(mark, RED, uses_colour(stream)), end="\n\n")
        facts = list(_replay_facts(tally, rejudging, at))
        if filters.reads_private and report.tally and report.tally.erased:
            facts.append(
                ("Erased", f"{counted(report.tally.erased, 'plan')} could not be searched")
            )
        _print_facts([*facts, *_report_facts(report)], stream)
    if not report.ok:
        raise typer.Exit(1)


def print_plans(
    replay: Replay,
    filters: Filters,
    *,
    at: int | None,
    quiet: bool,
    as_json: bool,
    rejudging: "PolicyReplay | None" = None,
    labels: dict[str, object] | None = None,
) -> Tally:
    """`quiet` only counts them. `labels` are added to each plan's JSON."""
    with progress_bar("Replaying", enabled=quiet or not sys.stdout.isatty()) as bar:
        if quiet and not rejudging:
            return replay.tally(filters, at=at, progress=bar)
        tally, timeline = Tally(), Timeline(last_index=replay.report.sound, brief=True)
        for story in replay.sound_entries(filters, at=at, progress=bar):
            if isinstance(story, HistoryEntry):
                # No policy judged an edit, so none would judge it otherwise.
                if as_json and not rejudging:
                    print_json(edit_record(story) | (labels or {}))
                elif not rejudging:
                    print("\n".join(timeline.edit_lines(story)), end="\n\n")
                continue
            differences = rejudging.differences(story) if rejudging else []
            if rejudging and not differences:
                continue
            tally.count(story.plan)
            is_only_possible = filters.path and filters.path_match(story) == "possible"
            if as_json and not quiet:
                rejudged: dict[str, object] = {"rejudged": differences} if rejudging else {}
                rejudged |= {"path_only_possible": True} if is_only_possible else {}
                print_json(plan_record(story) | rejudged | (labels or {}))
            elif not quiet:
                notes = [_difference(d, story.plan.version) for d in differences]
                notes += [_ONLY_POSSIBLE] if is_only_possible else []
                print("\n".join(timeline.lines(story, notes)), end="\n\n")
        return tally


def _difference(difference: "Difference", versions: int) -> str:
    subject = f"Version {difference.version}" if versions > 1 else "It"
    would, was = _VERDICTS[difference.would_be], _RECORDED[difference.was]
    text = f"{subject} would {would} under that policy; it {was}."
    if difference.stages in ([], [difference.command]):
        return text
    more = len(difference.stages) - _STAGES_LISTED
    listed = "; ".join(difference.stages[:_STAGES_LISTED]) + f"; {more:,} more" * (more > 0)
    return f"{text} Because of: {listed}"


def _replay_facts(tally: Tally, rejudging: "PolicyReplay | None", at: int | None) -> Iterator[Fact]:
    if at is not None:
        yield "As of", f"event {at}"
    if rejudging:
        counts = rejudging.counts
        judged = counted(counts.judged, "command")
        yield "Policy", f"{counts.differing:,} of {judged} would be judged differently"
        if counts.unjudged:
            yield "", f"{counts.unjudged:,} more could not be judged: their facts are not here"
    yield "Plans", _shares(tally.statuses, "{:,} {}") if tally.plans else "none"
    if tally.approvals:
        yield "Approvals", _shares(tally.approvals, "{:,} through {}")
    if tally.files_changed:
        others = tally.other_files_changed
        besides = f", besides {others:,} of git's own or in rebuilt folders" if others else ""
        source = counted(tally.files_changed - others, "file")
        yield "Changes", f"{source} created, modified or deleted{besides}"
    if tally.erased:
        yield "Erased", counted(tally.erased, "plan")


def _shares(counts: dict[str, int], form: str) -> str:
    largest_first = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    shares = ", ".join(form.format(count, name) for name, count in largest_first)
    return shares if len(counts) == 1 else f"{sum(counts.values()):,}: {shares}"


def _report_facts(report: Report) -> Iterator[Fact]:
    if report.ok:
        signed = "all signed" if not report.unsigned else f"{report.signed:,} signed"
        yield "Verified", f"{counted(report.events, 'event')}, {signed}"
        if report.unsigned:
            yield (
                "Unsigned",
                f"no checkpoint covers the last {counted(report.unsigned, 'event')} yet",
            )
    else:
        yield "FAILED", str(report.error)
        yield "Sound", _sound_part(report)
    if report.contents and report.ok:
        yield "Files", f"{counted(report.contents, 'saved content')}, each as its manifest says"
    if report.against is not None:
        yield "Against", f"extends the kept checkpoint of {counted(report.against, 'event')}"
    if report.unknown:
        listed = dict(list(report.unknown.items())[:_TYPES_LISTED])
        types = ", ".join(f"{name[:80]} ({count:,})" for name, count in listed.items())
        more = ", …" if len(report.unknown) > len(listed) else ""
        yield "Unknown", f"types from a newer term-mcp, checked by envelope alone: {types}{more}"
    if report.head:
        yield "Head", f"#{report.sound - 1} {report.head}"
    if report.key:
        yield "Key", report.key


def _sound_part(report: Report) -> str:
    if not report.sound:
        return "no event can be trusted"
    part = f"events 0 to {report.sound - 1}"
    if not report.unsigned:
        return f"{part}, as a checkpoint proves"
    proven = f"the first {report.signed:,}" if report.signed else "none of them"
    return f"{part} agree with one another; a checkpoint proves {proven}"


def _print_facts(facts: Iterable[Fact], stream: TextIO) -> None:
    styles = {"Verified": GREEN, "FAILED": RED}
    for label, line in facts:
        text, style = f"{label:<10}{visible(line)}", styles.get(label)
        print(paint(text, style, uses_colour(stream)) if style else text, file=stream)
