"""Runs a pending plan over throwaway overlays, for the person who must answer it.

How it works
------------

An outer bubblewrap shows this machine read-only and with no network. Each folder that a command may
write gets an overlay, and one throwaway folder takes the place of the temporary and cache folders.
Inside, `preview_run` starts the command in its ordinary sandbox. So whatever the command does, and
whatever the sandbox does on its behalf, can land only in the throwaway folder.

The ledger records that the preview happened, before it starts. It records nothing of the result,
because an agent can read its own plan.
"""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import anyio
import msgspec
from anyio import to_thread
from msgspec import Struct
from msgspec.structs import replace

from ledger.config.boundary import Boundary
from ledger.config.environment import Environment
from ledger.config.policy_file import load_operator_policy
from ledger.config.repository import find_repository
from ledger.config.settings import Settings, check_workspace
from ledger.consent.overlay import OverlayChanges, read_changes
from ledger.consent.preview_run import Trial, TrialEnd
from ledger.errors import Refusal
from ledger.execution.execute import REFUSED
from ledger.files import entries, within
from ledger.plan.actions import Caller, Preview
from ledger.plan.plan_events import Story
from ledger.redaction.redactor import Redactor
from ledger.sandbox.scratch import Scratch
from ledger.store.home import Home
from ledger.store.writer import Writer
from ledger.text import original

# A person waits for it, so a plan with a longer limit, or none, is stopped here.
MAX_SECONDS = 120
_START = "from ledger.consent.preview_run import main; main()"


class Previewed(Struct, frozen=True):
    end: TrialEnd
    timeout_s: float
    # Unredacted. Show them only through the two functions below.
    changes: OverlayChanges
    redact: Callable[[str], str]
    is_secret: Callable[[str], bool]


def why_not(story: Story) -> str | None:
    """Why what this plan asks for cannot be previewed, as a clause."""
    plan, draft = story.plan, story.private(story.plan.terms)
    if plan.status != "pending" or not (draft and plan.terms):
        return "only a command that waits for its approval has one"
    if draft.undo:
        return "it is an undo, which `term-mcp undo --dry-run` shows"
    if draft.redacted:
        return "it holds a secret that only the process that planned it knows"
    if draft.interactive:
        return "it is interactive, so what it does depends on what is typed"
    if plan.terms.sandbox != "full":
        return f"a preview needs the full sandbox, and this plan's is {plan.terms.sandbox}"
    return None


async def run_preview(settings: Settings, story: Story, approval_id: str, by: Caller) -> Previewed:
    """Only for a person: no tool, recipe or agent's token may lead here."""
    if cause := why_not(story):
        raise _no_preview(cause)
    terms, draft = story.plan.terms, story.private(story.plan.terms)
    assert terms and draft
    settings = replace(
        settings,
        workspace_root=Path(original(draft.workspace)),
        approval_mode=terms.mode,
        # This only lets policy judge the line as it did. The enclosure has no network to give.
        allow_network=terms.allow_network,
        sandbox="required",
    )
    check_workspace(settings)
    policy = load_operator_policy(settings)
    boundary, workspace = Boundary(settings, policy), str(settings.workspace_root)
    redactor = Redactor.for_workspace(settings, Home(settings.term_mcp_home).key_texts())
    timeout_s = min(draft.timeout_ms / 1000 or MAX_SECONDS, MAX_SECONDS)
    environment = Environment(settings, writable=boundary.writable)
    # If this process is killed, the next server removes its folder, as it would a server's.
    scratch, folder = Scratch(environment, {}), f"{environment.temp}/preview"
    try:
        scratch.prepare(writes=False)
        enclosure = _enclosure(boundary, environment, folder)
        action = Preview(Caller(by.channel, redactor.command(by.actor)), approval_id)
        await to_thread.run_sync(_record, settings, story.plan.id, action)
        end = await _run(enclosure, Trial(settings, policy, draft, timeout_s))
        changes = await to_thread.run_sync(read_changes, workspace, f"{folder}/upper0")
    finally:
        with anyio.CancelScope(shield=True):
            await to_thread.run_sync(scratch.remove)
    is_secret = partial(_is_secret, boundary)
    return Previewed(end, timeout_s, changes, redactor.text, is_secret)


def _is_secret(boundary: Boundary, relative: str) -> bool:
    return boundary.is_secret(f"{boundary.workspace}/{relative}")


def _record(settings: Settings, plan_id: str, action: Preview) -> None:
    with Writer(settings.term_mcp_home) as writer:
        writer.transact(lambda transaction: transaction.act(plan_id, action))


def _enclosure(boundary: Boundary, environment: Environment, folder: str) -> list[str]:
    """The outer bubblewrap's command. The workspace's overlay has the upper folder `upper0`."""
    program = shutil.which("bwrap", path=environment.read["PATH"])
    if program is None:
        raise _no_preview("`bwrap` is not on PATH")
    words = [program, "--unshare-user", "--unshare-net", "--unshare-ipc", "--die-with-parent"]
    words += ["--ro-bind", "/", "/", "--dev", "/dev", "--bind", "/proc", "/proc"]
    # The user's caches stay in view, beside an empty folder for term-mcp's own.
    own = environment.cache.parent
    own.parent.mkdir(exist_ok=True)
    for name in ("caches", "tmp"):
        os.makedirs(f"{folder}/{name}")
    words += ["--bind", f"{folder}/caches", str(own.parent)]
    for entry in entries(str(own.parent)):
        words += ["--ro-bind-try", entry.path, entry.path] * (entry.name != own.name)
    words += ["--bind", f"{folder}/tmp", f"{folder}/tmp", "--setenv", "TMPDIR", f"{folder}/tmp"]
    for number, lower in enumerate(_writable_folders(boundary, environment)):
        upper, work = f"{folder}/upper{number}", f"{folder}/work{number}"
        os.mkdir(upper, os.stat(lower).st_mode & 0o777)
        os.mkdir(work)
        words += ["--overlay-src", lower, "--overlay", upper, work, lower]
    return [*words, "--chdir", "/", "--"]


def _writable_folders(boundary: Boundary, environment: Environment) -> list[str]:
    """The workspace first. Whatever is not among them stays read-only."""
    workspace = str(boundary.workspace)
    git = find_repository(boundary.workspace, environment.user_home)
    others = sorted({environment.private_home, *git.git_folders, *map(str, boundary.writable)})
    found = [workspace]
    for folder in filter(os.path.isdir, others):
        if not any(within(folder, other) or within(other, folder) for other in found):
            found.append(folder)
    return found


async def _run(enclosure: list[str], trial: Trial) -> TrialEnd:
    # A write to a pipe would fail, and hide the cause, if bubblewrap gave up first.
    with tempfile.TemporaryFile() as given:
        pickle.dump(trial, given)
        given.seek(0)
        done = await anyio.run_process(
            [*enclosure, sys.executable, "-I", "-c", _START],
            stdin=given,
            stderr=subprocess.PIPE,
            check=False,
            start_new_session=True,
        )
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:1000].rstrip(".")
        needs = ". It needs bubblewrap 0.11 or later, and a TMPDIR that can hold an overlay"
        raise _no_preview(said + needs * (done.returncode != REFUSED))
    return msgspec.msgpack.decode(done.stdout, type=TrialEnd)


def _no_preview(cause: str) -> Refusal:
    return Refusal("no_preview", f"There is no preview: {cause}. Nothing was changed.")
