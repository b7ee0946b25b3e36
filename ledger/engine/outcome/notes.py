"""Notes, keyed by code, on what the sandbox did to a run whose output alone would mislead."""

import os

from ledger.format.output import Output
from ledger.policy.decision import Decision
from ledger.sandbox import stand_ins
from ledger.sandbox.sandbox import Sandbox

_BYTES_TO_EXPLAIN = 8192


def hidden_files_note(
    paths: list[str], decision: Decision, output: Output, *, has_succeeded: bool
) -> dict[str, str]:
    """`paths` are the secret files whose stand-ins were read."""
    searches = any(stage.argv[:1] in (("grep",), ("rg",)) for stage in decision.stages)
    if searches and has_succeeded:
        # Nearly every search passes a secret file, and its hits elsewhere are true.
        stdout = output.stdout.stored()
        paths = [path for path in paths if os.fsencode(os.path.basename(path)) in stdout]
    return {"secret_file_hidden": stand_ins.note(paths, decision.cwd)} if paths else {}


def denial_note(
    sandbox: Sandbox, decision: Decision, output: Output, *, network: bool, has_succeeded: bool
) -> dict[str, str]:
    # What a read prints is the files' text. Project code is often run with `2>&1 | tail`.
    runs_project_code = decision.kind in ("project", "network")
    streams = [output.stderr]
    if runs_project_code or not (has_succeeded or output.stderr.stored()):
        streams.insert(0, output.stdout)
    printed = b"\n".join(each.stored()[-_BYTES_TO_EXPLAIN:] for each in streams).strip()
    if not printed:
        return {}
    names = [word for stage in decision.stages for word in stage.argv[:3]]
    hint = sandbox.explain(
        printed.decode(errors="replace"),
        writes=decision.writes,
        network=network,
        programs={*names, *map(os.path.basename, names)},
        has_succeeded=has_succeeded,
    )
    return {"sandbox_denied": hint} if hint else {}
