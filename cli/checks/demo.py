"""The whole product in a few seconds. Every step is real, in a folder that is then deleted."""

import io
import math
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import anyio
from msgspec import Struct

from ledger.config.environment import Environment
from ledger.config.settings import load_settings
from ledger.engine.engine import Engine, open_engine
from ledger.engine.history.undo import undo_request
from ledger.engine.request import Request
from ledger.engine.sessions import Session
from ledger.format.bodies import UndoTerms
from ledger.format.checkpoint import VerifierKey
from ledger.plan.actions import Approve, Caller, Cancel
from ledger.plan.plan_events import Story
from ledger.store.home import Home
from projections.display.status import ShownStatus, shown_status
from projections.exports.bundle import write_bundle
from projections.exports.bundle_check import BundleReport, check_bundle
from projections.query.filters import Filters
from projections.query.replay import open_replay
from projections.verification.verifier import Report, verify_ledger

AGENT = Caller("cli", "demo agent")
OPERATOR = Caller("cli", "demo operator")
_NOTES = "TODO: write the changelog\n"
_PRIVATE_WORDS = ("notes.txt", "changelog", "sleep", AGENT.actor, OPERATOR.actor)


class Scene(Struct, frozen=True):
    name: str
    command: str
    intent: str
    expected: ShownStatus
    timeout_seconds: float | None = None


class Played(Struct, frozen=True):
    name: str
    command: str
    plan_id: str
    status: ShownStatus
    ok: bool


class Demo(Struct, frozen=True):
    ok: bool
    scenes: list[Played]
    ledger: Report
    # The event that was rewritten in a copy of the ledger, and what verification then said.
    tampered_index: int
    tampered: Report
    bundle: BundleReport


SCENES = (
    Scene("read", "grep -n TODO notes.txt", "See what is left to do", "succeeded"),
    Scene("refusal", "cat ../outside.txt", "Look beyond the workspace", "blocked"),
    Scene("approval", "echo 'Wrote the changelog' >> notes.txt", "Note the work", "succeeded"),
    Scene("mistake", "rm notes.txt", "Tidy up, and destroy the notes", "succeeded"),
    Scene("undo", "", "Bring the notes back", "succeeded"),
    Scene("cancel", "sleep 15", "Wait, until someone cancels", "cancelled"),
    Scene("timeout", "sleep 15", "Outstay a limit of 0.3 s", "timed_out", 0.3),
)


async def demonstrate() -> tuple[Demo, list[Story]]:
    """The results, and the plans as a replay of the ledger gives them."""
    with tempfile.TemporaryDirectory(prefix="term-mcp-demo-") as folder:
        workspace, home = Path(folder, "project"), Path(folder, "home")
        workspace.mkdir()
        (workspace / "notes.txt").write_text(_NOTES)
        Path(folder, "outside.txt").write_text("Not part of the project.\n")
        scenes = await _play_all(workspace, home)
        notes = workspace / "notes.txt"
        is_back = notes.exists() and notes.read_text() == f"{_NOTES}Wrote the changelog\n"
        with open_replay(home) as replay:
            stories, report = list(replay.stories(Filters())), replay.report
        tampered_index = stories[-1].events[-1].public.index
        tampered = _tamper(home, Path(folder, "copy"), tampered_index)
        shared = io.BytesIO()
        write_bundle(home, shared, share_safe=True)
    bundle = check_bundle(io.BytesIO(shared.getvalue()), VerifierKey.parse(report.key))
    checks = (
        all(scene.ok for scene in scenes),
        is_back,
        tampered.index == tampered_index,
        bundle.ok and bundle.complete and bundle.share_safe,
        not any(word.encode() in shared.getvalue() for word in _PRIVATE_WORDS),
    )
    return Demo(all(checks), scenes, report, tampered_index, tampered, bundle), stories


async def _play_all(workspace: Path, home: Path) -> list[Played]:
    variables = {
        "WORKSPACE_ROOT": workspace,
        "TERM_MCP_HOME": home,
        "APPROVAL_MODE": "confirm",
        "DESKTOP_NOTIFICATIONS": "false",
    }
    session = Session.mint()
    settings = load_settings(variables, environ={})
    async with open_engine(settings) as engine:
        played: list[Played] = []
        for scene in SCENES:
            request = Request(
                command=scene.command, intent=scene.intent, timeout_seconds=scene.timeout_seconds
            )
            if scene.name == "undo":
                request = undo_request(UndoTerms((played[-1].plan_id,)), scene.intent)
            played.append(await _play(engine, session, scene, request))
    # A workspace's build cache is kept between runs, but this workspace will not be back.
    shutil.rmtree(Environment(settings).cache, ignore_errors=True)
    return played


async def _play(engine: Engine, session: Session, scene: Scene, request: Request) -> Played:
    story = await engine.submit(request, AGENT, session)
    if asked := story.plan.request:
        story = await engine.act(story.plan.id, Approve(OPERATOR, asked.approval_id))
    if scene.expected == "cancelled":
        story = await engine.follow(story, AGENT, 0)
        await anyio.sleep(0.2)
        await engine.act(story.plan.id, Cancel(OPERATOR, "That is long enough."))
    plan = (await engine.follow(story, AGENT, math.inf)).plan
    status = shown_status(plan)
    return Played(scene.name, request.command, plan.id, status, status == scene.expected)


def _tamper(home: Path, copy: Path, index: int) -> Report:
    """In a copy, make the run that timed out read as a success."""
    shutil.copytree(home, copy)
    with closing(sqlite3.connect(Home(copy).database)) as db, db:
        db.execute("DROP TRIGGER events_never_change")
        rewrite = "UPDATE events SET public = replace(public, 'timed_out', 'succeeded')"
        db.execute(f"{rewrite} WHERE idx = ?", (index,))
    return verify_ledger(copy)
