"""The HTML report: one page with no script that loads nothing, in light and dark."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path
from typing import BinaryIO

import msgspec

from ledger.format.checkpoint import to_base64
from ledger.format.events import RunFinished
from ledger.plan.plan_events import Story
from ledger.text import visible
from projections.display.amounts import counted, duration
from projections.display.narrative import Step, steps
from projections.display.status import answer_to, reasons, shown_status
from projections.exports.report_chart import GROUP_OF, chart, moment
from projections.exports.report_summary import MAX_PATHS, Latest, Summary
from projections.files.entries import HistoryEntry, entry_of
from projections.files.host_edit import public_only
from projections.query.filters import Filters
from projections.verification.signed_ledger import SignedLedger

MAX_FILE_ROWS = MAX_HOST_ROWS = 50
_MAX_STEPS = 20
_MAX_LINE_CHARACTERS = 200
_MAX_DETAIL_CHARACTERS = 1500
_UNRECORDED = "With <code>ALLOW_NETWORK=true</code>, connections are not recorded."
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>term-mcp audit report</title>
"""


def write_report(
    out: BinaryIO,
    ledger: SignedLedger,
    entries: Iterable[Story | HistoryEntry],
    filters: Filters,
    *,
    share_safe: bool,
) -> int:
    summary = Summary()
    for entry in entries:
        summary.add(entry)
    style = Path(__file__).with_suffix(".css").read_text(encoding="utf-8")
    out.write(f"{_HEAD}<style>\n{style}</style>\n<main>\n".encode())
    out.write(_heading(summary, filters, share_safe).encode())
    if summary.tally.plans:
        for part in _Page(ledger, summary, share_safe).sections():
            out.write(part.encode())
    elif summary.edits.total:
        out.write(_changed_files(summary, share_safe).encode())
    if summary.edits.total:
        out.write(_edits(ledger, summary.edits, share_safe).encode())
    out.write(f"{_footer(ledger)}</main>\n</html>\n".encode())
    return summary.tally.plans


class _Page:
    def __init__(self, ledger: SignedLedger, summary: Summary, share_safe: bool) -> None:
        self._ledger, self._summary, self._share_safe = ledger, summary, share_safe

    def sections(self) -> Iterator[str]:
        summary = self._summary
        yield _figures(summary)
        yield _section("Timeline", *chart(summary.timeline))
        yield '<div class="columns">'
        yield _section("Outcomes", "", _bars(summary.tally.statuses))
        yield _section("Refusals by reason", "", _bars(summary.refusal_codes, "refused"))
        yield _section("Approvals by channel", "", _bars(summary.tally.approvals, "approved"))
        yield "</div>\n"
        yield _section(
            "Refusals",
            _extent(summary.refusals, "blocked, denied or expired plan"),
            _table(
                ("Asked", "Status", "Plan", "Reason"),
                [(*_identity(story), _reason(story)) for story in self._stories(summary.refusals)],
            ),
        )
        yield _section(
            "Approvals",
            _extent(summary.approvals, "request"),
            _table(
                ("Asked", "Status", "Plan", "Answer"),
                [(*_identity(story), _answer(story)) for story in self._stories(summary.approvals)],
            ),
        )
        yield _changed_files(summary, self._share_safe)
        yield _hosts(summary, self._share_safe)
        invitation = '<span class="on-screen">Open one for its story.</span>'
        plans = "".join(map(_plan, self._stories(summary.plans)))
        yield _section(
            "Plans",
            f"{_extent(summary.plans, 'plan')} {invitation}",
            plans,
        )

    def _stories(self, latest: Latest) -> Iterator[Story]:
        for plan_id in reversed(latest.ids):
            story = self._ledger.story(plan_id)
            yield story.public_only() if self._share_safe else story


def _changed_files(summary: Summary, share_safe: bool) -> str:
    makers = counted(summary.writing_runs, "run")
    makers += f" and {counted(summary.edits.total, 'edit')}" * bool(summary.edits.total)
    note = f"{counted(summary.source_changes, 'change')} in {makers}"
    if others := summary.tally.other_files_changed:
        note += f", and {others:,} more in git's own files and rebuilt folders"
    if share_safe:
        return _section("Changed files", f"{note}. Their names are withheld.", "")
    note += "."
    # Folders that stand for many files come after the files.
    ranked = sorted(summary.paths.items(), key=lambda it: (it[0][1].endswith("/"), -sum(it[1])))
    if len(ranked) > MAX_FILE_ROWS:
        note += f" The {MAX_FILE_ROWS} paths changed most often are shown."
    if len(ranked) >= MAX_PATHS:
        note += f" Only the first {MAX_PATHS:,} paths were counted by name."
    rows = [
        (_code(path), _text(workspace), *map(_number, counts))
        for (workspace, path), counts in ranked[:MAX_FILE_ROWS]
    ]
    table = _table(("Path", "Workspace", "Created", "Modified", "Deleted"), rows, "files")
    return _section("Changed files", note, table)


def _hosts(summary: Summary, share_safe: bool) -> str:
    ranked = summary.hosts.ranked()
    if not (ranked or summary.connecting_runs):
        return _section("Hosts", f"No connection is on record. {_UNRECORDED}", "")
    if share_safe:
        runs = counted(summary.connecting_runs, "run")
        return _section("Hosts", f"{runs} connected, or tried to. The names are withheld.", "")
    note = f"{counted(len(ranked), 'host')}, by the bytes sent to each. {_UNRECORDED}"
    note += f" The first {MAX_HOST_ROWS} are shown." * (len(ranked) > MAX_HOST_ROWS)
    rows = [
        (
            _code(to.name),
            *map(_number, (to.runs, to.connections, to.refused, to.sent_bytes, to.received_bytes)),
        )
        for to in ranked[:MAX_HOST_ROWS]
    ]
    titles = ("Host", "Runs", "Allowed", "Refused", "Bytes sent", "Received")
    return _section("Hosts", note, _table(titles, rows, "hosts"))


def _number(count: int) -> str:
    return f"{count:,}" if count else ""


def _edits(ledger: SignedLedger, latest: Latest, share_safe: bool) -> str:
    rows = []
    for name in reversed(latest.ids):
        edit = entry_of(ledger.stream(name), is_proven=True)
        edit = public_only(edit) if share_safe else edit
        what = f'<code class="id">{_text(edit.id[:8])}</code> {_text(edit.what)}'
        rows.append(
            (f"<time>{moment(edit.at_ms)}</time>", _text(edit.who), what, _text(edit.workspace))
        )
    note = f"{_extent(latest, 'edit')} Each is a host's word, with no sandbox and no receipt."
    return _section("Edits", note, _table(("Reported", "Host", "Edit", "Workspace"), rows))


def _heading(summary: Summary, filters: Filters, share_safe: bool) -> str:
    timeline, facts = summary.timeline, ["No plans."]
    if summary.tally.plans:
        facts = [
            f"Plans asked for from {moment(timeline.first_ms)} to {moment(timeline.last_ms)} UTC."
        ]
    for name, value in msgspec.structs.asdict(filters).items():
        if value and name.endswith("_ms"):
            facts.append(f"Filter: {name[:-3]} {moment(value)}.")
        elif value and name == "statuses":
            facts.append(f"Filter: status {', '.join(value)}.")
        elif value and name != "typed_in":
            # A filter's text is as private as what it matches.
            facts.append(f"Filter: {name} {'(withheld)' if share_safe else _code(value)}.")
    form = "Share-safe: no commands, paths or names" if share_safe else "Holds commands and paths"
    return (
        f'<header><h1>term-mcp audit report</h1><span class="form">{form}</span></header>\n'
        f'<p class="note">{" ".join(facts)}</p>\n'
    )


def _footer(ledger: SignedLedger) -> str:
    checkpoint = ledger.checkpoint
    return (
        f"<footer><p>Made from events that were checked against the signed checkpoint of "
        f"{counted(checkpoint.size, 'event')} with root {_code(to_base64(checkpoint.root))} and "
        f"key {_code(str(ledger.key))}.</p><p>Anyone can edit this page, so it proves nothing "
        "by itself. For proof, use <code>term-mcp export --format bundle</code> and "
        "<code>term-mcp verify</code>.</p></footer>\n"
    )


def _figures(summary: Summary) -> str:
    tally, groups = summary.tally, Counter[str]()
    for status, count in tally.statuses.items():
        groups[GROUP_OF[status]] += count
    figures = (
        ("", "Plans", tally.plans),
        ("succeeded", "Succeeded", groups["succeeded"]),
        ("failed", "Failed or stopped", groups["failed"]),
        ("refused", "Refused", groups["refused"]),
        ("approved", "Approved", sum(tally.approvals.values())),
        ("", "File changes", summary.source_changes),
    )
    cards = (f'<div class="{tone}"><b>{n:,}</b>{label}</div>' for tone, label, n in figures)
    return f'<div class="figures">{"".join(cards)}</div>\n'


def _section(title: str, note: str, body: str) -> str:
    said = f'<p class="note">{note}</p>' if note else ""
    return f"<section><h2>{title}</h2>{said}\n{body}</section>\n"


def _extent(latest: Latest, noun: str) -> str:
    if latest.total > len(latest.ids):
        return f"The newest {len(latest.ids)} of {counted(latest.total, noun)}; CSV lists them all."
    return f"{counted(latest.total, noun)}{', newest first' if latest.total > 1 else ''}."


def _bars(counts: dict[str, int], tone: str = "") -> str:
    most = max(counts.values(), default=1)
    rows = "".join(
        f'<div class="{tone or GROUP_OF[name]}"><span>{_text(name.replace("_", " "))}</span>'
        f'<span><i style="width:{100 * count / most:.1f}%"></i></span><b>{count:,}</b></div>\n'
        for name, count in sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    )
    return f'<div class="bars">{rows}</div>' if rows else '<p class="note">None.</p>'


def _table(titles: Sequence[str], rows: Sequence[Sequence[str]], kind: str = "plans") -> str:
    if not rows:
        return ""
    head = "".join(f"<th>{title}" for title in titles)
    body = "".join(f"<tr><td>{'<td>'.join(row)}\n" for row in rows)
    table = f'<table class="{kind}"><thead><tr>{head}<tbody>\n{body}</table>'
    return f'<div class="scroll" tabindex="0">{table}</div>'


def _identity(story: Story) -> tuple[str, str, str]:
    plan, status = story.plan, shown_status(story.plan)
    what = f'<code class="id">{_text(plan.id[:8])}</code> '
    if draft := story.private(plan.terms):
        what += _code(draft.command)
    elif plan.decision:
        what += f"<em>class {plan.decision.kind}{', erased' if plan.erasure else ''}</em>"
    badge = f'<span class="badge {GROUP_OF[status]}">{status.replace("_", " ")}</span>'
    return f"<time>{moment(story.events[0].public.at_ms)}</time>", badge, what


def _reason(story: Story) -> str:
    """Of a denial or an expiry, the last reason is the one that refused it."""
    said = reasons(story)
    return _text(" ".join(said if story.plan.status == "blocked" else said[-1:]))


def _answer(story: Story) -> str:
    plan = story.plan
    answer = answer_to(plan)
    if not (answer and plan.request):
        return "<em>None</em>"
    (step,) = (step for step in steps(story) if step.index == answer.index)
    return f"{_text(step.text)}, after {duration(max(0, answer.at_ms - plan.request.at_ms))}"


def _plan(story: Story) -> str:
    end = story.plan.end
    took = duration(end.duration_ms) if isinstance(end, RunFinished) else ""
    cells = "".join(f"<span>{cell}</span>" for cell in (*_identity(story), took))
    told = steps(story)
    # A plan can be revised without end; its last steps are the ones that counted.
    hidden = len(told) - _MAX_STEPS
    earlier = f"<li><em>{counted(hidden, 'earlier step')}</em>" if hidden > 0 else ""
    items = earlier + "".join(map(_step, told[-_MAX_STEPS:]))
    # A browser prints nothing of a closed <details>, so the story follows it and CSS folds it.
    return f"<details><summary>{cells}</summary></details><ol>{items}</ol>\n"


def _step(step: Step) -> str:
    details = "".join(
        f"<dt>{label}<dd>{_text(value, _MAX_DETAIL_CHARACTERS, lines=True)}"
        for label, value in step.details
    )
    return (
        f'<li><span class="id">#{step.index} {step.stage}</span>'
        f"<div>{_text(step.text)}{f'<dl>{details}</dl>' if details else ''}</div>"
    )


def _code(value: str) -> str:
    return f"<code>{_text(value)}</code>"


def _text(value: str, most: int = _MAX_LINE_CHARACTERS, *, lines: bool = False) -> str:
    """Everything that comes from the ledger or the user goes through here."""
    shown = escape(visible(value[:most], keep="\n\t" if lines else ""))
    return shown + (f" <em>and {len(value) - most:,} more characters</em>" * (len(value) > most))
