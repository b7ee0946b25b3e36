import asyncio
import gc
import os
from contextlib import AsyncExitStack

import pytest

from ledger.engine import answers
from ledger.engine.engine import open_engine
from ledger.engine.request import Request
from ledger.engine.sessions import Session
from ledger.errors import BadInput, LedgerUnavailable, NotFound, Refusal
from ledger.format.codec import type_name
from ledger.plan.actions import Approve, Cancel, Deny, Expire, Pause, Resume
from ledger.sandbox.capture import Capture
from ledger.text import original
from projections.display.status import reasons
from projections.verification.verifier import verify_ledger
from tests.ledger.samples import AGENT, PERSON, add_run
from tests.ledger.sandbox.harness import sleepers, unique_seconds

pytestmark = pytest.mark.anyio
WAIT_S = 60
SECRET = "hunter2-" + "9f8e7d6c5b4a"


@pytest.fixture
async def engines(make_settings):
    """`await engines(APPROVAL_MODE="confirm")` opens one more engine on this test's ledger."""
    async with AsyncExitStack() as stack:

        async def another(**variables):
            return await stack.enter_async_context(open_engine(make_settings(**variables)))

        yield another


async def submit(engine, command, start=True, **details):
    return await engine.submit(
        Request(command=command, **details), AGENT, Session.mint(), start=start
    )


async def run(engine, command, **details):
    return await engine.follow(await submit(engine, command, **details), AGENT, WAIT_S)


async def approve(engine, story, remember_ms=None):
    command = Approve(PERSON, story.plan.request.approval_id)
    return await engine.act(story.plan.id, command, remember_ms)


async def until(probe):
    for _ in range(WAIT_S * 50):
        if probe():
            return
        await asyncio.sleep(0.02)
    raise AssertionError("the condition never held")


async def fail_commits(engine, monkeypatch, numbers, *, persist):
    """Make the commits with these numbers, counted from now, report an I/O error."""
    writer = engine._services.store.writer
    commit, calls = writer.commit, []

    def faulty(works):
        calls.append(works)
        if len(calls) not in numbers:
            return commit(works)
        if persist:
            commit(works)
        raise LedgerUnavailable("disk I/O error")

    monkeypatch.setattr(writer, "commit", faulty)
    return calls


@pytest.mark.parametrize("command", ["pwd", "touch a", "sleep 0.15"])
async def test_a_runs_buffers_are_freed_without_the_garbage_collector(engines, command):
    engine = await engines(APPROVAL_MODE="trusted")
    gc.collect()
    gc.freeze()
    gc.disable()
    try:
        assert (await run(engine, command)).plan.status == "succeeded"
        await until(lambda: not any(type(each) is Capture for each in gc.get_objects()))
    finally:
        gc.enable()
        gc.unfreeze()


async def test_a_read_is_five_events_in_two_commits(engines, workspace, monkeypatch):
    engine = await engines()
    commits = await fail_commits(engine, monkeypatch, (), persist=False)
    story = await run(engine, "cat README.md", intent="Look around")
    stored = await engine.story(story.plan.id)
    assert [type_name(event.public).removesuffix(".v1") for event in stored.events] == [
        "intent.stated",
        "plan.drafted",
        "policy.decided",
        "run.started",
        "run.finished",
    ]
    assert len(commits) == 2
    assert (await engine.output(stored)).stdout.text() == "# Sample\nhello\n"
    assert stored.private(stored.plan.intent).why == "Look around"
    assert stored.private(stored.plan.terms).cwd == str(workspace)


@pytest.mark.parametrize(
    "command", ["rm README.md", "cat 'unclosed", "", "cat ../x", "a\0b", "\ud800"]
)
async def test_a_refused_command_is_recorded_with_its_cause(engines, workspace, command):
    engine = await engines()
    story = await engine.story((await run(engine, command)).plan.id)
    assert story.plan.status == "blocked" and story.plan.start is None and reasons(story)
    assert (workspace / "README.md").exists()


async def test_an_engine_that_is_never_used_records_nothing(make_settings, home):
    async with open_engine(make_settings()):
        pass
    assert verify_ledger(home).events == 1


async def test_a_workspace_that_holds_the_ledger_is_refused(engines, home):
    with pytest.raises(BadInput, match="TERM_MCP_HOME"):
        await engines(WORKSPACE_ROOT=home.parent)


async def test_events_are_signed_without_being_asked(engines, home):
    engine = await engines()
    size = (await run(engine, "pwd")).plan.end.index + 1
    await until(lambda: (home / "checkpoint").read_text().split("\n")[1] == str(size))


async def test_a_name_that_is_not_utf8_runs_in_another_process(engines, workspace, home):
    name = os.fsdecode(b"caf\xe9")
    (workspace / name).write_text("found\n")
    planned = await submit(await engines(), f"cat {name}", start=False)
    other = await engines()
    story = await other.follow(planned, AGENT, WAIT_S)
    assert (await other.output(story)).stdout.text() == "found\n"
    assert original(story.private(story.plan.end).stages[0].argv[1]) == name
    assert verify_ledger(home).ok


async def test_an_approved_plan_starts_only_where_it_is_asked_to(engines, workspace):
    server, desk = await engines(APPROVAL_MODE="confirm"), await engines()
    story = await server.follow(await submit(server, "touch made"), AGENT, 0)
    await approve(desk, story)
    await asyncio.sleep(0.1)
    assert (await server.story(story.plan.id)).plan.status == "approved"
    story = await server.follow(story, AGENT, WAIT_S)
    assert story.private(story.plan.end).changes.created == ("made",)


async def test_engines_racing_on_one_approved_plan_run_it_once(engines, workspace):
    servers = [await engines(APPROVAL_MODE="confirm") for _ in range(3)]
    story = await submit(servers[0], "echo once >> log")
    waiters = asyncio.gather(*(s.follow(story, AGENT, WAIT_S) for s in servers * 2))
    await approve(servers[1], story)
    assert {result.plan.status for result in await waiters} == {"succeeded"}
    assert (workspace / "log").read_text() == "once\n"


async def test_answers_racing_each_other_leave_one_outcome(engines, home):
    racers = [await engines(APPROVAL_MODE="confirm", APPROVAL_TIMEOUT=0.02) for _ in range(4)]
    for turn in range(24):
        story = await submit(racers[0], "touch made")
        plan = story.plan
        await asyncio.sleep(turn / 1000)
        commands = [
            Approve(PERSON, plan.request.approval_id),
            Deny(PERSON, plan.request.approval_id),
        ]
        commands += [Cancel(PERSON), Expire()]
        attempts = [racer.act(plan.id, commands[(n + turn) % 4]) for n, racer in enumerate(racers)]
        results = await asyncio.gather(*attempts, return_exceptions=True)
        assert all(isinstance(r, Refusal) for r in results if isinstance(r, Exception))
        final = (await racers[0].story(plan.id)).plan
        assert final.status in ("denied", "cancelled", "expired")
        assert {r.plan.end for r in results if hasattr(r, "plan")} <= {None, final.end}
    assert verify_ledger(home).ok


async def test_a_waiter_records_the_expiry(engines):
    story = await run(await engines(APPROVAL_MODE="confirm", APPROVAL_TIMEOUT=0.05), "touch made")
    assert story.plan.status == "expired"


@pytest.mark.parametrize(
    ("variables", "cause"),
    [({}, "mode"), ({"APPROVAL_MODE": "trusted", "ALLOW_NETWORK": "true"}, "network")],
)
async def test_a_plan_never_runs_on_other_terms(engines, workspace, variables, cause):
    story = await submit(await engines(APPROVAL_MODE="trusted"), "touch made", start=False)
    with pytest.raises(Refusal, match=cause):
        await (await engines(**variables)).follow(story, AGENT, WAIT_S)
    assert not (workspace / "made").exists()


async def test_a_link_swapped_in_after_planning_is_caught(engines, workspace, tmp_path):
    engine = await engines(SANDBOX="off")
    story = await submit(engine, "cat README.md", start=False)
    (tmp_path / "outside").write_text("private")
    (workspace / "README.md").unlink()
    (workspace / "README.md").symlink_to(tmp_path / "outside")
    with pytest.raises(Refusal, match="verdict"):
        await engine.follow(story, AGENT, WAIT_S)


async def test_a_stale_plan_is_closed_on_record(engines, make_settings, workspace):
    async with open_engine(make_settings(APPROVAL_MODE="trusted")) as gone:
        orphan = await submit(gone, "touch made", start=False)
    engine = await engines()
    own = await submit(engine, "cat README.md", start=False)
    (workspace / "README.md").unlink()
    (workspace / "README.md").symlink_to("src/app.py")
    for story, cause in ((orphan, "mode"), (own, "links")):
        with pytest.raises(Refusal, match=cause):
            await engine.follow(story, AGENT, WAIT_S)
        closed = await engine.story(story.plan.id)
        assert closed.plan.status == "cancelled" and cause in reasons(closed)[-1]


@pytest.mark.parametrize("seconds", [16.1, 4.03, 8.0501, 19.99])
async def test_an_approved_plan_starts_whatever_its_timeout(engines, seconds):
    engine = await engines(APPROVAL_MODE="confirm", COMMAND_TIMEOUT=seconds)
    for details in ({}, {"timeout_seconds": seconds}):
        story = await approve(engine, await submit(engine, "touch made", **details))
        assert (await engine.follow(story, AGENT, WAIT_S)).plan.status == "succeeded"


async def test_a_secret_is_run_but_never_stored(engines, workspace, home, monkeypatch):
    monkeypatch.setenv("DEPLOY_TOKEN", SECRET)
    planner, other = await engines(APPROVAL_MODE="confirm"), await engines(APPROVAL_MODE="confirm")
    story = await submit(planner, f"echo {SECRET} | tee {SECRET}", intent=f"Use {SECRET}")
    with pytest.raises(Refusal, match="without remembering"):
        await approve(other, story, remember_ms=60_000)
    await approve(other, story)
    with pytest.raises(Refusal, match="secret"):
        await other.follow(story, AGENT, WAIT_S)
    assert (await planner.follow(story, AGENT, WAIT_S)).plan.status == "succeeded"
    assert (workspace / SECRET).read_text() == f"{SECRET}\n"
    for path in home.glob("ledger.db*"):
        assert SECRET.encode() not in path.read_bytes()


async def test_a_grant_covers_the_same_terms_alone(engines):
    engine = await engines(APPROVAL_MODE="confirm")
    await approve(engine, await submit(engine, "tee out", stdin="a"), remember_ms=60_000)
    again = await run(engine, "tee out", stdin="a")
    assert (again.plan.status, again.plan.approval.channel) == ("succeeded", "grant")
    for command, details in [
        ("tee other", {"stdin": "a"}),
        ("tee out > more", {"stdin": "a"}),
        ("tee out", {"stdin": "b"}),
        ("tee out", {"stdin": "a", "cwd": "src"}),
        ("tee out", {"stdin": "a", "timeout_seconds": 5}),
    ]:
        assert (await submit(engine, command, **details)).plan.status == "pending"
    console_only = await engines(APPROVAL_MODE="confirm", APPROVAL_CHANNELS="console")
    assert (await submit(console_only, "tee out", stdin="a")).plan.status == "pending"


async def test_a_grant_runs_out(engines):
    engine = await engines(APPROVAL_MODE="confirm")
    await approve(engine, await submit(engine, "touch made"), remember_ms=1)
    await asyncio.sleep(0.01)
    assert (await submit(engine, "touch made")).plan.status == "pending"


async def test_another_process_pauses_resumes_and_cancels(engines, workspace):
    seconds = unique_seconds()
    ticking = "while :; do echo tick >> log; sleep 0.01; done"
    (workspace / "tick.sh").write_text(f"sleep {seconds} & {ticking}\n")
    owner, desk = await engines(APPROVAL_MODE="trusted", SANDBOX="off"), await engines()
    story = await submit(owner, "sh tick.sh", timeout_seconds=120)
    log = workspace / "log"
    await until(lambda: log.exists() and sleepers(seconds))
    await desk.act(story.plan.id, Pause(PERSON))
    await until(lambda: sleepers(seconds) == ["T"])
    frozen = log.read_text()
    await asyncio.sleep(0.3)
    assert log.read_text() == frozen
    await desk.act(story.plan.id, Resume(PERSON))
    await until(lambda: log.read_text() != frozen)
    await desk.act(story.plan.id, Cancel(PERSON, "enough"))
    story = await desk.follow(story, AGENT, WAIT_S)
    assert (story.plan.status, story.plan.end.signal) == ("cancelled", 15)
    assert reasons(story)[-1].endswith("enough")


async def test_paused_time_counts_toward_the_timeout(engines):
    engine = await engines(APPROVAL_MODE="trusted")
    story = await submit(engine, "sleep 100", timeout_seconds=2)
    await engine.act(story.plan.id, Pause(PERSON))
    assert (await engine.follow(story, AGENT, WAIT_S)).plan.status == "timed_out"


async def test_commands_past_max_processes_wait_their_turn(engines):
    engine = await engines(APPROVAL_MODE="trusted", MAX_PROCESSES=2)
    stories = await asyncio.gather(*(run(engine, "sleep 0.05") for _ in range(6)))
    spans = [(story.plan.start.index, story.plan.end.index) for story in stories]
    assert {story.plan.status for story in stories} == {"succeeded"}
    assert max(sum(a <= start < b for a, b in spans) for start, _ in spans) == 2


async def test_a_plan_cancelled_while_it_waits_its_turn_never_starts(engines, workspace):
    engine = await engines(APPROVAL_MODE="trusted", MAX_PROCESSES=1)
    first = await submit(engine, "sleep 100")
    second = await engine.follow(await submit(engine, "touch made"), AGENT, 0)
    assert engine.owns(second.plan.id)
    for story in (second, first):
        await engine.act(story.plan.id, Cancel(PERSON))
    await until(lambda: not engine.owns(second.plan.id))
    assert not (workspace / "made").exists()


async def test_writes_that_overlap_say_so(engines, workspace):
    one, other = await engines(APPROVAL_MODE="trusted"), await engines(APPROVAL_MODE="trusted")
    slow = await submit(one, "touch a && sleep 100")
    await until((workspace / "a").exists)
    inner = await run(other, "touch b")
    await one.act(slow.plan.id, Cancel(PERSON))
    stories = inner, await one.follow(slow, AGENT, WAIT_S), await run(other, "touch c")
    assert [s.private(s.plan.end).changes.overlapped for s in stories] == [True, True, False]


async def test_a_protected_file_that_a_command_creates_is_reported(engines, workspace):
    (workspace / "plant.sh").write_text("echo {} > .mcp.json\n")
    story = await run(await engines(APPROVAL_MODE="trusted", SANDBOX="off"), "sh plant.sh")
    assert "protected_path_created" in story.plan.end.codes


async def test_shutdown_records_runs_and_keeps_requests(engines):
    engine = await engines(APPROVAL_MODE="confirm")
    pending, sleeper = await submit(engine, "touch made"), await submit(engine, "sleep 100")
    sleeper = await engine.follow(await approve(engine, sleeper), AGENT, 0)
    waiters = asyncio.gather(*(engine.follow(s, AGENT, WAIT_S) for s in (pending, sleeper)))
    await asyncio.sleep(0)
    await engine.stop()
    assert [story.plan.status for story in await waiters] == ["pending", "cancelled"]


@pytest.mark.parametrize("turns", range(1, 6))
async def test_a_caller_cancelled_in_mid_submit_leaves_nothing_running(engines, turns):
    engine = await engines(APPROVAL_MODE="trusted")
    await run(engine, "pwd")
    reader = engine.reader
    size = reader.size()
    call = asyncio.create_task(submit(engine, "sleep 100"))
    for _ in range(turns):
        await asyncio.sleep(0)
    if not call.cancel():
        await engine.act(call.result().plan.id, Cancel(PERSON))
    await until(lambda: reader.size() > size + 1)
    plan_id = next(reader.events(size + 1, size + 2)).public.stream
    await until(lambda: reader.story(plan_id).plan.status == "cancelled")


async def test_other_workspaces_plans_and_sessions_are_not_found(engines, tmp_path):
    story = await run(await engines(), "pwd")
    (tmp_path / "elsewhere").mkdir()
    stranger = await engines(WORKSPACE_ROOT=tmp_path / "elsewhere")
    with pytest.raises(NotFound):
        await stranger.story(story.plan.id)
    for session_id in (story.plan.intent.session_id, "made-up"):
        with pytest.raises(NotFound):
            await stranger.submit(Request(command="pwd"), AGENT, Session(session_id))


async def test_nothing_runs_on_a_full_disk_and_work_goes_on_after(engines, workspace, home):
    engine = await engines(APPROVAL_MODE="trusted")
    store = engine._services.store
    await store.transact(lambda t: t.read().db.execute("PRAGMA max_page_count = 1").fetchall())
    with pytest.raises(LedgerUnavailable, match="full"):
        await run(engine, "touch made", stdin="x" * 50_000)
    assert not (workspace / "made").exists()
    await store.transact(lambda t: t.read().db.execute("PRAGMA max_page_count = 9999").fetchall())
    assert (await run(engine, "touch made")).plan.status == "succeeded"
    assert verify_ledger(home).ok


async def test_a_start_that_persisted_despite_an_error_never_runs(engines, workspace, monkeypatch):
    engine = await engines(APPROVAL_MODE="trusted")
    story = await submit(engine, "touch made", start=False)
    await fail_commits(engine, monkeypatch, {1}, persist=True)
    with pytest.raises(LedgerUnavailable):
        await engine.follow(story, AGENT, WAIT_S)
    assert (await engine.follow(story, AGENT, WAIT_S)).plan.status == "lost"
    assert not (workspace / "made").exists()


@pytest.mark.parametrize("persist", [True, False])
async def test_an_outcome_is_recorded_once_through_an_error(engines, home, monkeypatch, persist):
    engine = await engines()
    await fail_commits(engine, monkeypatch, {2}, persist=persist)
    story = await run(engine, "echo hello")
    assert (story.plan.length, (await engine.output(story)).stdout.text()) == (5, "hello\n")
    assert verify_ledger(home).ok


async def test_an_outcome_that_cannot_be_recorded_is_not_told(engines, monkeypatch):
    engine = await engines()
    await fail_commits(engine, monkeypatch, {2, 3, 4, 5}, persist=False)
    story = await submit(engine, "echo hello")
    with pytest.raises(LedgerUnavailable, match="could not be recorded"):
        await engine.follow(story, AGENT, WAIT_S)
    assert (await engine.follow(story, AGENT, WAIT_S)).plan.status == "lost"


async def test_two_calls_in_one_turn_do_not_share_the_last_slot(engines, workspace):
    engine = await engines(APPROVAL_MODE="trusted", MAX_PROCESSES=1)
    stories = await asyncio.gather(submit(engine, "sleep 100"), submit(engine, "touch made"))
    assert [story.plan.status for story in stories] == ["running", "cleared"]


async def test_a_secret_that_expansion_brings_in_is_not_stored(engines, workspace):
    (workspace / ".env").write_text("DB_PASSWORD='correct horse, battery'\n")
    (workspace / "correct horse, battery").touch()
    story = await run(await engines(), "echo c*")
    assert story.private(story.plan.end).stages[0].argv == ("echo", "[REDACTED]")


async def test_an_approval_does_not_follow_a_link_that_was_moved(engines, workspace):
    engine = await engines(APPROVAL_MODE="confirm")
    (workspace / "build").mkdir()
    (workspace / "out").symlink_to("build")
    story = await approve(engine, await submit(engine, "rm out/app.py"), remember_ms=60_000)
    (workspace / "out").unlink()
    (workspace / "out").symlink_to("src")
    with pytest.raises(Refusal, match="links"):
        await engine.follow(story, AGENT, WAIT_S)
    assert (await submit(engine, "rm out/app.py")).plan.status == "pending"


async def test_revoking_a_grant_ends_the_plans_stocked_up_under_it(engines, workspace):
    engine = await engines(APPROVAL_MODE="confirm")
    await approve(engine, await submit(engine, "touch made"), remember_ms=60_000)
    story = await submit(engine, "touch made", start=False)
    answers.revoke_alone(engine.settings, story.plan.approval.grant_id, PERSON)
    story = await engine.follow(story, AGENT, WAIT_S)
    assert story.plan.status == "cancelled" and "revoked" in reasons(story)[-1]
    assert not (workspace / "made").exists()


async def test_a_workspace_named_like_its_password_still_finds_its_plans(engines, tmp_path):
    folder = tmp_path / "shop2024x"
    folder.mkdir()
    (folder / ".env").write_text("POSTGRES_PASSWORD=shop2024x\n")
    engine = await engines(WORKSPACE_ROOT=folder, APPROVAL_MODE="confirm")
    story = await approve(engine, await submit(engine, "touch made"))
    assert (await engine.follow(story, AGENT, WAIT_S)).plan.status == "succeeded"


async def test_a_reason_is_redacted_for_the_plans_own_workspace(engines, workspace, tmp_path):
    (workspace / ".env").write_text(f"DEPLOY_TOKEN={SECRET}\n")
    (tmp_path / "elsewhere").mkdir()
    server = await engines(APPROVAL_MODE="confirm")
    console = await engines(WORKSPACE_ROOT=tmp_path / "elsewhere")
    first, second = [(await submit(server, "touch made")).plan.id for _ in range(2)]
    for story in (
        answers.record_alone(console.settings, first, Cancel(PERSON, f"not {SECRET}")),
        await console.act(second, Cancel(PERSON, f"not {SECRET}")),
    ):
        assert story.private(story.plan.end).reason == "not [REDACTED]"


async def test_a_bug_in_one_append_spares_the_others_in_its_commit(engines):
    store = (await engines())._services.store
    broken, sound = await asyncio.gather(
        store.transact(lambda t: 1 / 0),
        store.transact(add_run, store.writer.id),
        return_exceptions=True,
    )
    assert isinstance(broken, ZeroDivisionError) and sound.plan.end


async def test_a_run_whose_changes_cannot_be_listed_says_why(engines, monkeypatch):
    monkeypatch.setattr("ledger.workspace.survey.MAX_SOURCE_ENTRIES", 100)
    engine = await engines(APPROVAL_MODE="trusted")
    story = await run(engine, "mkdir many; touch many/{1..101}")
    assert story.plan.status == "succeeded" and "changes_not_listed" in story.plan.end.codes
    assert "over 100 files" in reasons(story)[-1]
