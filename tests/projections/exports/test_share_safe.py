"""Markers go through the real engine in every field that a user controls, and must not come out."""

import asyncio
import os
import shlex
import tempfile
from hashlib import sha256
from pathlib import Path

from blake3 import blake3
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from ledger.config.settings import load_settings
from ledger.engine import grants
from ledger.engine.engine import open_engine
from ledger.engine.request import Request
from ledger.engine.sessions import Session
from ledger.format.bodies import Origin
from ledger.plan import actions as c
from ledger.upkeep import deletion
from tests.projections.exports.samples import FORMATS, checked, exported, record

FIELDS = (
    "workspace", "agent", "approver", "denier", "canceller", "host", "reader", "revoker", "eraser",
    "argument", "folder", "stdin", "intent", "recipe", "digest", "resource", "output", "missing",
    "file", "program", "syntax", "outside", "variable", "denial", "cancellation", "revision",
    "pattern", "reason", "setting",
)  # fmt: skip
# No hex digit or base64 run can spell this by chance.
STEM = "zq_"
POLICY = f'[[rule]]\naction = "deny"\nprogram = "{STEM}pattern"\nreason = "{STEM}reason"\n'


async def use_everything(home, root, marks):
    """Returns the workspace, and the plans by what became of them."""
    workspace = root / marks["workspace"]
    (workspace / marks["folder"]).mkdir(parents=True)
    (workspace / "notes").write_text(marks["output"], encoding="utf-8")
    policy = root / "policy.toml"
    policy.write_text(POLICY)
    variables = {
        "TERM_MCP_HOME": home,
        "WORKSPACE_ROOT": workspace,
        "APPROVAL_MODE": "confirm",
        "POLICY_FILE": policy,
        "DEEPSEEK_MODEL": marks["setting"],
    }
    quoted = {name: shlex.quote(mark) for name, mark in marks.items()}
    agent, session = c.Caller("stdio", marks["agent"]), Session.mint()
    origin = Origin(
        recipe_id=marks["recipe"], recipe_sha256=marks["digest"], resource=marks["resource"]
    )
    async with open_engine(load_settings(variables, environ=os.environ)) as engine:

        async def ask(command, revise=None, **details):
            request = Request(command=command, intent=marks["intent"], origin=origin, **details)
            story = await engine.submit(request, agent, session, revise=revise)
            return story if story.plan.request else await engine.follow(story, agent, 60)

        async def answer(story, kind, by, *more):
            return await engine.act(story.plan.id, kind(by, story.plan.request.approval_id, *more))

        told = {
            "read": await ask(
                f"cat ../notes - {quoted['missing']}", cwd=marks["folder"], stdin=marks["stdin"]
            ),
            "echo": await ask(f"echo {quoted['argument']}"),
            "syntax": await ask(f"echo {quoted['syntax']} ((("),
            "outside": await ask(f"cat /{quoted['outside']}"),
            "variable": await ask(f"set -u; echo ${STEM}variable"),
            "rule": await ask(f"{STEM}pattern"),
        }
        write = await ask(f"touch {quoted['file']}")
        approval = c.Approve(c.Caller("cli", marks["approver"]), write.plan.request.approval_id)
        told["write"] = await engine.follow(
            await engine.act(write.plan.id, approval, 60_000), agent, 60
        )
        told["granted"] = await engine.follow(await ask(f"touch {quoted['file']}"), agent, 60)
        program = await ask(f"./{quoted['program']}")
        await answer(program, c.LeaveUnanswered, c.Caller("elicitation", marks["host"]), "decline")
        told["denied"] = await answer(
            program, c.Deny, c.Caller("cli", marks["denier"]), marks["denial"]
        )
        revised = await ask(f"mkdir {quoted['revision']}", revise=(await ask("mkdir x")).plan.id)
        cancel = c.Cancel(c.Caller("console", marks["canceller"]), marks["cancellation"])
        told["cancelled"] = await engine.act(revised.plan.id, cancel)
        await engine.record_receipt_read(write.plan.id, c.Caller("http", marks["reader"]), session)
    return workspace, told


@settings(
    max_examples=4,
    phases=[Phase.generate],
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.text("a \"'\\<&=,;é→", max_size=6), min_size=len(FIELDS), max_size=len(FIELDS)))
def test_no_marker_reaches_a_share_safe_export(tmp_path, endings):
    root = Path(tempfile.mkdtemp(dir=tmp_path.resolve()))
    home = root / "home"
    marks = {name: f"{STEM}{name}{end}." for name, end in zip(FIELDS, endings, strict=True)}
    workspace, told = asyncio.run(use_everything(home, root, marks))
    assert {name: story.plan.status for name, story in told.items()} == {
        **dict.fromkeys(("read", "variable"), "failed"),
        **dict.fromkeys(("echo", "write", "granted"), "succeeded"),
        **dict.fromkeys(("syntax", "outside", "rule"), "blocked"),
        "denied": "denied",
        "cancelled": "cancelled",
    }

    def tidy(t, _):
        grants.revoke(t, told["granted"].plan.approval.grant_id, c.Caller("cli", marks["revoker"]))
        deletion.erase(t, told["granted"].plan.id, c.Caller("cli", marks["eraser"]))

    record(home, tidy)
    # Each marker was recorded, so its absence below means something.
    private = exported(home, "bundle").decode()
    assert [name for name in FIELDS if STEM + name not in private] == []

    guessable = [story.private(story.plan.terms).command for story in told.values()]
    digests = [
        h(text.encode()).hexdigest()
        for text in (*guessable, f"{marks['argument']}\n")
        for h in (sha256, blake3)
    ]
    for filters in (
        {},
        {"plan": told["write"].plan.id},
        {"workspace": str(workspace), "grep": f"{STEM}intent", "path": marks["file"]},
    ):
        for form in FORMATS:
            text = exported(home, form, share_safe=True, **filters).decode()
            assert told["write"].plan.id[:8] in text
            assert [
                found for found in (STEM, str(root), "_base64", *digests) if found in text
            ] == []
        assert checked(exported(home, "bundle", share_safe=True, **filters), home).share_safe
