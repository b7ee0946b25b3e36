"""The console's routes for reading and proving the ledger."""

import io
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import islice

from msgspec import Struct
from starlette.responses import StreamingResponse

from ledger.clock import wall_clock_ms
from ledger.errors import BadInput
from ledger.store.home import Home, read_key
from ledger.text import visible
from projections.exports.bundle import write_bundle
from projections.exports.report_chart import GROUP_OF, GROUPS
from projections.query.filters import Filters
from projections.query.history import History
from projections.query.index import HOUR_MS
from projections.receipts.check import Checked, check_receipts
from transport.console import views
from transport.console.listing import listed_plans
from transport.console.request_context import PRIVATE_HEADERS, RequestContext
from transport.console.threads import in_thread
from transport.console.typed_filters import typed_filters

PAGE_PLANS = 50
RECENT_PLANS = 12
MAX_CHECKED_RECEIPTS = 200
# A filter that the index cannot answer reads each plan, so its count stops here.
MAX_COUNTED_PLANS = 1000
_ACTIVITY_MS = 31 * 24 * HOUR_MS
_CHUNK_BYTES = 1 << 20


class _Pasted(Struct, frozen=True, forbid_unknown_fields=True):
    text: str


async def timeline(context: RequestContext) -> object:
    """Newest first. `older` is the `before` of the next page."""
    filters, size, before = await typed_filters(context), PAGE_PLANS, context.query("before")
    if context.query("mine"):
        filters, size = Filters(session=context.session.id), RECENT_PLANS
    if before and not (before.isdecimal() and len(before) < 19):
        raise BadInput("`before` takes the `older` of the page before.")

    def page(history: History) -> object:
        beyond = int(before) if before else None
        found, has_more = listed_plans(history, filters, size, newest_first=True, beyond=beyond)
        older = found[-1].index if has_more else None
        rows = [views.row(entry, is_ours=context.owns(entry.id)) for entry in found]
        return {"plans": rows, "older": older}

    return await context.history(page)


async def matches(context: RequestContext) -> object:
    filters = await typed_filters(context)

    def count(history: History) -> object:
        if not (filters.grep or filters.path or filters.host or filters.plan):
            return {"count": history.count(filters), "more": False}
        found = sum(1 for _ in islice(history.plans(filters), MAX_COUNTED_PLANS + 1))
        return {"count": min(found, MAX_COUNTED_PLANS), "more": found > MAX_COUNTED_PLANS}

    return await context.history(count)


async def activity(context: RequestContext) -> object:
    now_ms, workspace = wall_clock_ms(), context.workspace
    hours = await context.history(
        lambda history: history.activity(now_ms - _ACTIVITY_MS, workspace)
    )
    return {"now_ms": now_ms, "hours": hours, "groups": GROUPS, "group_of": GROUP_OF}


async def verification(context: RequestContext) -> object:
    verifier, size = context.verifier, await context.history(lambda history: history.reader.size())
    state = {"running": verifier.is_running, "current": verifier.is_current}
    return {**state, "result": verifier.result, "size": size}


async def verify(context: RequestContext) -> None:
    context.verifier.start()


async def bundle(context: RequestContext) -> StreamingResponse:
    """Written whole before any is sent, so that a fault is an error and not half a file."""
    home, filters = context.settings.term_mcp_home, await typed_filters(context)
    share_safe = bool(context.query("share_safe"))
    with ExitStack() as stack:
        # Beside the ledger, since the shared temporary folder is often memory.
        file = stack.enter_context(tempfile.TemporaryFile(dir=home))
        write = partial(write_bundle, home, file, filters, share_safe=share_safe)
        await in_thread(lambda progress: write(progress=progress))
        closing = stack.pop_all()

    def chunks() -> Iterator[bytes]:
        with closing:
            file.seek(0)
            yield from iter(lambda: file.read(_CHUNK_BYTES), b"")

    headers = {**PRIVATE_HEADERS, "content-length": str(file.tell())}
    return StreamingResponse(chunks(), media_type="application/x-ndjson", headers=headers)


async def check(context: RequestContext) -> object:
    pasted = io.BytesIO(context.body(_Pasted).text.encode())
    checks = check_receipts(pasted, read_key(Home(context.settings.term_mcp_home).receipt_key))
    found = await in_thread(lambda _: list(islice(checks, MAX_CHECKED_RECEIPTS + 1)))
    if not 0 < len(found) <= MAX_CHECKED_RECEIPTS:
        raise BadInput(
            f"Paste from 1 to {MAX_CHECKED_RECEIPTS} receipts. For more, use "
            "`term-mcp receipt validate`."
        )
    return list(map(_verdict, found))


def _verdict(checked: Checked) -> dict[str, str]:
    if checked.error or checked.receipt is None:
        why = " It was changed, or another ledger signed it." if checked.receipt else ""
        return {"error": visible(f"The receipt at line {checked.line} {checked.error}.{why}")}
    return {"status": checked.receipt.status, "command": visible(checked.receipt.command)}
