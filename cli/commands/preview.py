"""`term-mcp preview`: what a pending plan would do."""

import asyncio
import sys
from functools import partial

from cli import context
from cli.commands.approvals import ApprovalId
from cli.terminal import diff_text, event_loop
from cli.terminal.output import JsonFlag, print_json, uses_colour
from cli.terminal.pager import page
from cli.terminal.preview_lines import NO_NOTES, preview_lines
from ledger.consent.preview import Previewed, run_preview
from ledger.errors import Refusal
from ledger.tasks import first_of
from ledger.text import storable
from projections.display import preview_text


def preview(approval: ApprovalId, json: JsonFlag = False) -> None:
    """Run a pending plan on a throwaway copy with no network, and show its diff and output.

    Example: term-mcp preview 9c1d07be
    """
    settings = context.settings()
    with context.history() as history:
        plan_id, approval_id = history.find_approval(approval)
        story = history.reader.story(plan_id)

    async def unless_interrupted(stop: asyncio.Event) -> Previewed:
        async def interrupted() -> Previewed:
            await stop.wait()
            raise Refusal("cancelled", "The preview was interrupted. Nothing was changed.")

        running = partial(run_preview, settings, story, approval_id, context.operator())
        return await first_of(running, interrupted)

    result = event_loop.run(unless_interrupted, settings)
    if json:
        files = diff_text.as_json(NO_NOTES, preview_text.patches(result), with_text=True)["files"]
        kept = ("path", "kind", "added", "removed", "patch", "omitted")
        return print_json(
            {
                "approval_id": approval_id,
                "exit_code": result.end.exit_code,
                "stdout": result.end.output.stdout.text(),
                "stderr": result.end.output.stderr.text(),
                "files": [{name: file[name] for name in kept if name in file} for file in files],
                "notes": list(map(storable, preview_text.summary(result))),
            }
        )
    lines = preview_lines(result, colour=uses_colour(sys.stdout))
    return page(lines) if sys.stdout.isatty() else print("\n".join(lines))
