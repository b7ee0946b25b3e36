"""Answers a hook in its own process, where no server of the project runs."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import asdict, replace

from ledger.engine.history.edits import note_edit_alone
from ledger.errors import Problem
from transport.hosts.hooks.answer import HookCall, HookRequest


def answer_without_server(fields: Mapping[str, Any], payload: bytes) -> dict[str, object]:
    request = HookRequest(**fields)
    call = HookCall(request, payload)
    settings = replace(request.settings({"WORKSPACE_ROOT": request.project}), names_workspace=False)
    if reply := call.judge(settings):
        return asdict(reply)
    try:
        note_edit_alone(settings, call.edit(settings.workspace_root))
    except Problem as problem:
        return asdict(call.reply(problem))
    return asdict(call.reply())
