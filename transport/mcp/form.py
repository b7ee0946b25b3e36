"""The form that asks for approval in a host. Where the host would cut it short, there is none."""

from rich.cells import cell_len, chop_cells

from ledger.text import first_few, visible
from projections.display.amounts import time_limit
from projections.display.approval_view import Review, manner, review_lines, unwritten_paths
from projections.display.inputs import key_lines
from transport.mcp.wire import Json

MAX_FORM_CHARACTERS = 100_000
# Claude Code shows a message of up to 4 lines, and cuts each at the width of its terminal. It does
# not tell that width, so this is what it has room for in 80 columns.
_SMALL_FORM_HOST = "claude-code"
_SMALL_FORM_LINES, _SMALL_FORM_COLUMNS = 4, 72
_SHORT_REACH = "With any further arguments, anywhere in this workspace"


def form_for(shown: Review, client: str) -> Json | None:
    """`client` is the host's name and version. The command comes first."""
    title = "Allow this connection" if shown.connection else "Run this command"
    title = "Type this" if shown.input else title
    approve = {"type": "boolean", "title": title}
    if is_small := client.partition(" ")[0] == _SMALL_FORM_HOST:
        lines = _essentials(shown)
        if len(lines) > _SMALL_FORM_LINES:
            return None
        if shown.network and shown.allowed_hosts and not shown.is_question:
            approve["title"] = _title_with_hosts(shown.allowed_hosts)
        # The intent is only the agent's claim, so it may be cut.
        approve["description"] = f"Intent: {visible(shown.intent) or '(none stated)'}"
    else:
        fields = review_lines(shown, first="Command")
        lines = [f"{label}: {text}" if label else f"    {text}" for label, text in fields]
    if len(message := "\n".join(lines)) > MAX_FORM_CHARACTERS:
        return None
    reason = {"type": "string", "title": "If not, tell the agent why"}
    properties = {"approve": approve, "reason": reason}
    offer = visible(f"If so, also allow {' and '.join(shown.prefixes)} for an hour")
    if shown.prefixes and not (is_small and cell_len(offer) > _SMALL_FORM_COLUMNS):
        reach = _SHORT_REACH if is_small else visible(shown.reach)
        properties["remember"] = {"type": "boolean", "title": offer, "description": reach}
    schema = {"type": "object", "properties": properties, "required": ["approve"]}
    return {"message": message, "requestedSchema": schema}


def _title_with_hosts(hosts: tuple[str, ...]) -> str:
    """A small form has no row to spare, so its title names as many hosts as fit."""
    for count in range(min(len(hosts), _SMALL_FORM_COLUMNS), 0, -1):
        title = visible(f"Run it, with access to {first_few(hosts, count)}")
        if len(title) <= _SMALL_FORM_COLUMNS:
            return title
    return f"Run it, with access to the listed hosts ({len(hosts)})"


def _essentials(shown: Review) -> list[str]:
    """All that a yes must not be given without, in rows that fit a small form."""
    if shown.connection:
        # The command is running already, so it is only named.
        command = visible(f"For the running command {shown.command[:_SMALL_FORM_COLUMNS]}")
        return [*_rows(visible(f"Connect to {shown.connection}")), *_rows(command)[:2]]
    if given := shown.input:
        typed = (row for line in key_lines(given) for row in _rows(visible(f"Type: {line}")))
        # These only say where the text goes, so they may be cut.
        places = [f"Into: {shown.command}", *([f"After: {given.prompt}"] if given.prompt else [])]
        return [*typed, *(_rows(visible(place[:200]))[0] for place in places)]
    first, *further = shown.command.removesuffix("\n").split("\n")
    paths = (path for stage in shown.stages for path in unwritten_paths(stage, shown.cwd))
    limit = "up to " * bool(shown.timeout_ms) + time_limit(shown.timeout_ms)
    lines = [
        f"$ {first}",
        *(f"> {line}" for line in further),
        *([f"Stdin: {shown.stdin}"] if shown.stdin else []),
        *(f"Reaches {path}" for path in paths),
        *(f"Runs {way}" for way in manner(shown)),
        f"In {shown.cwd}" + ("" if shown.can_undo else ". It cannot be undone"),
        f"{shown.risk.capitalize()} risk ({shown.kind}), network {shown.network_word}, "
        f"sandbox {shown.sandbox}, {limit}",
    ]
    return [row for line in lines for row in _rows(visible(line))]


def _rows(line: str) -> list[str]:
    """A row that carries on the one before is marked, so it cannot pass for a line of its own."""
    if cell_len(line) <= _SMALL_FORM_COLUMNS:
        return [line]
    first, *further = chop_cells(line, _SMALL_FORM_COLUMNS - 1)
    return [first, *(f"…{row}" for row in further)]
