"""The filters of a request, taken as a person types them into the page."""

from datetime import tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from msgspec.structs import replace

from ledger.errors import BadInput
from ledger.text import original
from projections.query.filters import Filters, parse_filters
from projections.query.history import History
from transport.console.request_context import RequestContext
from transport.console.text import readable

_NAMES = ("since", "until", "session", "plan", "status", "grep", "path", "host")


async def typed_filters(context: RequestContext) -> Filters:
    """A search ignores case, and a workspace or a file may go by the last part of its path."""
    given = {name: context.query(name) for name in _NAMES}
    zone = _zone(context.query("zone")) if given["since"] or given["until"] else None
    filters = parse_filters(**given, workspace=await _workspace(context), zone=zone)
    if context.workspace and filters.workspace not in (None, context.workspace):
        raise BadInput("The agent token reads only this workspace. Leave that filter out.")
    return replace(
        filters,
        workspace=context.workspace or filters.workspace,
        grep=filters.grep and f"(?i){filters.grep}",
        path_in_any_folder=bool(filters.path),
    )


async def _workspace(context: RequestContext) -> str | None:
    typed = original(context.query("workspace") or "")
    if "\0" in typed:
        raise BadInput("A workspace's path cannot hold a NUL character. Type it again.")
    if not typed or typed.startswith(("/", "~", "./", "../")) or typed in (".", ".."):
        return typed or None
    known = [context.workspace] if context.workspace else await context.history(_all_workspaces)
    ending = f"/{typed.rstrip('/').casefold()}"
    found = [path for path in known if path.casefold().endswith(ending)]
    if len(found) == 1:
        return found[0]
    if found:
        raise BadInput(f"Several workspaces have that name. Give more of one: {', '.join(found)}.")
    raise BadInput(f"No workspace on record is called “{readable(typed[:80])}”.")


def _all_workspaces(history: History) -> list[str]:
    return history.workspaces(Filters())


def _zone(name: str | None) -> tzinfo | None:
    """The browser's time zone, in which the page shows times and so a person types them."""
    try:
        return ZoneInfo(name) if name else None
    except (ZoneInfoNotFoundError, ValueError, OSError) as error:
        raise BadInput(
            f"The server does not know the time zone {(name or '')[:80]!r}. Upgrade its tzdata."
        ) from error
