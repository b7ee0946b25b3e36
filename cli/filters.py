"""The filter options, which are the same on every command that lists plans."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any

import typer
from msgspec.structs import replace

from projections.query.filters import parse_filters

_OPTIONS = {
    "since": ("TIME", "Plans asked for from then on: 2h, yesterday, a date or ISO 8601."),
    "until": ("TIME", "Plans asked for before then. A day is included whole."),
    "workspace": ("DIR", "Plans in this workspace."),
    "session": ("ID", "Plans in this session."),
    "plan": ("ID", "This plan."),
    "status": ("LIST", "Plans with one of these statuses, such as blocked,denied."),
    "grep": ("REGEX", "Plans whose command or stated intent matches."),
    "path": ("PATH", "Runs that changed this file, folder or glob, from here or the workspace."),
    "host": ("HOST", "Runs that connected there, or tried to: example.org, *.org, localhost:5432."),
}


def with_filters(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's keyword-only `filters: Filters` parameter with the options."""

    @functools.wraps(command)
    def filtered(**options: Any) -> None:
        filters = parse_filters(**{name: options.pop(name) for name in _OPTIONS})
        if filters.path:
            filters = replace(filters, typed_in=os.getcwd())
        command(filters=filters, **options)

    signature = inspect.signature(command)
    parameters = [p for p in signature.parameters.values() if p.name != "filters"]
    for name, (metavar, text) in _OPTIONS.items():
        option = Annotated[str | None, typer.Option(f"--{name}", metavar=metavar, help=text)]
        kind = inspect.Parameter.KEYWORD_ONLY
        parameters.append(inspect.Parameter(name, kind, default=None, annotation=option))
    vars(filtered)["__signature__"] = signature.replace(parameters=parameters)
    filtered.__annotations__ = {p.name: p.annotation for p in parameters}
    return filtered
