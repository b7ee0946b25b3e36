"""`show`: one plan's whole story."""

from typing import Annotated

import typer

from cli import context
from cli.terminal.following import OutputFollower, until_it_ends
from cli.terminal.output import BOLD, JsonFlag, print_json, say
from cli.terminal.timeline import Timeline
from ledger.clock import wall_clock_ms
from ledger.format.output import Output
from ledger.plan.lifecycle import ACTIVE, STARTABLE
from ledger.plan.plan_events import Story
from ledger.plan.streams import begins_plan
from ledger.store.live_output import read_live_output
from ledger.store.reader import Reader
from ledger.text import visible
from projections.display.amounts import counted
from projections.display.narrative import steps
from projections.display.plan_json import plan_record
from projections.files.entries import open_timeline
from projections.files.host_edit import edit_record, find_stream
from projections.receipts.proven import ProvenPlan, prove_plan


def show(
    plan_id: Annotated[
        str, typer.Argument(metavar="ID", help="A plan's, approval's or edit's id, or its start.")
    ],
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Print its output as it comes, until it ends.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Tell one plan's whole story, with its output and the files that it changed.

    Example: term-mcp show 3f2a9c1e
    """
    with context.history() as history:
        name = find_stream(history, plan_id)
        if not begins_plan(history.reader.stream(name, limit=1)[0].public):
            return _show_edit(name, as_json)
        reader = history.reader
        if follow and not (story := reader.story(name)).plan.end:
            if not as_json:
                return _follow(reader, story)
            for _ in until_it_ends(reader, story):
                pass
        proven = prove_plan(reader, name)
    story, output = proven.story, proven.output
    if story.plan.status in ACTIVE:
        output = read_live_output(reader.home, name) or output
    _warn_if_unproven(proven)
    if as_json:
        streams = {
            "stdout": output and output.stdout.text(),
            "stderr": output and output.stderr.text(),
        }
        return print_json(plan_record(story) | streams | {"steps": steps(story)})
    timeline = Timeline(last_index=story.events[-1].public.index, brief=False)
    print("\n".join(timeline.lines(story)))
    for name, stream in (("stdout", output.stdout), ("stderr", output.stderr)) if output else ():
        if text := stream.text():
            size = counted(stream.total_bytes, "byte")
            print(timeline.paint(f"\n{name}, {size}", BOLD))
            for line in text.replace("\r\n", "\n").removesuffix("\n").split("\n"):
                print(" ", visible(line, keep="\t"))
    if note := _last_word(reader, story, output):
        print(f"\n{visible(note)}")
    return None


def _show_edit(name: str, as_json: bool) -> None:
    with open_timeline(context.settings().term_mcp_home) as timeline:
        edit = timeline.find(name)
    if not edit.is_proven:
        say("term-mcp: No checkpoint covers this entry yet, so it is unproven.")
    if as_json:
        print_json(edit_record(edit))
    else:
        drawing = Timeline(last_index=edit.events[-1].public.index, brief=False)
        print("\n".join(drawing.edit_lines(edit)))


def _follow(reader: Reader, story: Story) -> None:
    """The story so far, the output, and then the steps that came meanwhile."""
    story = prove_plan(reader, story.plan.id).story
    timeline = Timeline(last_index=story.events[-1].public.index, brief=False)
    print("\n".join(timeline.lines(story)), end="\n\n", flush=True)
    follower = OutputFollower(reader)
    for newest in until_it_ends(reader, story):
        follower.print_new(newest)
    follower.end_line()
    proven = prove_plan(reader, story.plan.id)
    _warn_if_unproven(proven)
    print("", *timeline.lines(proven.story, after=len(story.events)), sep="\n")
    if note := _last_word(reader, proven.story, proven.output):
        print(f"\n{visible(note)}")


def _warn_if_unproven(proven: ProvenPlan) -> None:
    if not proven.is_proven:
        say("term-mcp: No checkpoint covers this plan's newest events yet, so they are unproven.")


def _last_word(reader: Reader, story: Story, output: Output | None) -> str | None:
    plan = story.plan
    if output is None and not plan.erasure:
        return "Its output was pruned."
    if not plan.start and plan.is_overdue(wall_clock_ms()):
        return "Its time for approval has passed, so it will not run."
    if plan.start and not plan.end and not reader.home.is_alive(plan.start.engine):
        return "The process that ran it has gone, and its output with it."
    if plan.awaited:
        short = plan.awaited.approval_id[:8]
        return f"It waits for `term-mcp approve {short}` or `term-mcp deny {short}`."
    if plan.status in STARTABLE:
        return "It starts when its agent asks to run it."
    if plan.status in ACTIVE:
        return f"Its output is recorded when it ends. `term-mcp show -f {plan.id[:8]}` follows it."
    return None
