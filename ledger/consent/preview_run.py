"""The process that runs a previewed command, inside the enclosure that `preview` builds.

It judges the line and starts it in an ordinary sandbox, as a server would. It reads a pickled Trial
from its parent, and answers with a TrialEnd in MessagePack. It has no part in the ledger.
"""

import asyncio
import pickle
import sys

import anyio
import msgspec
from msgspec import Struct

from ledger.config.boundary import Boundary
from ledger.config.policy_file import OperatorPolicy
from ledger.config.settings import Settings
from ledger.errors import Problem, Refusal
from ledger.execution.execute import REFUSED, execute
from ledger.format.bodies import Draft
from ledger.format.output import Output
from ledger.policy.policy import Policy
from ledger.redaction.redactor import Redactor
from ledger.sandbox.capture import Capture
from ledger.sandbox.sandbox import Sandbox
from ledger.store.home import Home
from ledger.text import original


class Trial(Struct, frozen=True):
    settings: Settings
    operator_policy: OperatorPolicy
    draft: Draft
    timeout_s: float


class TrialEnd(Struct, frozen=True):
    # None if it was stopped at its time limit.
    exit_code: int | None
    # Redacted, like the notes.
    output: Output
    notes: tuple[str, ...]


async def _run(trial: Trial) -> TrialEnd:
    settings, draft = trial.settings, trial.draft
    boundary = Boundary(settings, trial.operator_policy)
    redactor = Redactor.for_workspace(settings, Home(settings.term_mcp_home).key_texts())
    captures = {name: Capture(redactor, draft.max_output_bytes) for name in ("stdout", "stderr")}
    sandbox = await Sandbox.open(settings, boundary)
    try:
        policy = Policy(
            settings, trial.operator_policy, boundary, sandbox.environment, sandbox.level
        )
        script = policy.judge(
            original(draft.command), cwd=original(draft.cwd), literal_globs=draft.literal_globs
        )
        if script.decision.verdict == "block":
            raise Refusal("blocked", redactor.text(" ".join(script.decision.reasons)))

        def receive(stream: str, data: bytes) -> None:
            captures[stream].feed(data, may_skip=True)

        stdin = original(draft.stdin).encode(errors="surrogateescape")
        job = sandbox.job(
            script.decision.writes,
            False,
            stdin,
            receive,
            compares_work_tree=script.decision.compares_work_tree,
        )
        timer = asyncio.get_running_loop().call_later(trial.timeout_s, job.stop)
        try:
            execution = await execute(script, job)
            has_timed_out = job.stopped and not job.was_cut_short
        finally:
            timer.cancel()
            await job.close()
    finally:
        await sandbox.close()
    for capture in captures.values():
        while capture.work_off():
            pass
        capture.finish()
    notes = (*job.notes.values(), *(execution.refusal.reasons if execution.refusal else ()))
    return TrialEnd(
        None if has_timed_out else execution.exit_code,
        Output(captures["stdout"].snapshot(), captures["stderr"].snapshot()),
        tuple(map(redactor.text, notes)),
    )


def main() -> None:
    try:
        end = anyio.run(_run, pickle.load(sys.stdin.buffer))
    except Problem as problem:
        print(problem, file=sys.stderr)
        sys.exit(REFUSED)
    sys.stdout.buffer.write(msgspec.msgpack.encode(end))
