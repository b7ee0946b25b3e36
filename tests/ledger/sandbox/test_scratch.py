"""$TMPDIR and the git folder, as an agent meets them through the engine."""

from contextlib import AsyncExitStack

import pytest

from ledger.engine.engine import open_engine
from tests.ledger.engine.test_engine import run
from tests.ledger.sandbox.harness import open_sandbox, plant

pytestmark = pytest.mark.anyio
confined = pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])


@pytest.fixture
async def trusted_engine(backend, make_settings, private_folders):
    await (await open_sandbox(make_settings(SANDBOX=backend))).close()
    async with AsyncExitStack() as stack:
        yield lambda **variables: stack.enter_async_context(
            open_engine(make_settings(SANDBOX=backend, APPROVAL_MODE="trusted", **variables))
        )


async def status(engine, command):
    return (await run(engine, command)).plan.status


async def test_a_read_finds_what_earlier_commands_wrote(trusted_engine, workspace):
    plant(workspace / "build.sh", 'echo built; echo inner > "$TMPDIR/own"')
    engine = await trusted_engine()
    assert await status(engine, "cat $TMPDIR/log") == "failed"
    assert await status(engine, "sh build.sh > $TMPDIR/log") == "succeeded"
    assert await status(engine, "grep built $TMPDIR/log && grep inner $TMPDIR/own") == "succeeded"
    assert await status(await trusted_engine(), "cat $TMPDIR/log") == "failed"


@confined
async def test_what_project_code_leaves_there_does_not_steer_a_read(trusted_engine, workspace):
    outside = plant(workspace.parent / "outside")
    script = f"""cd "$TMPDIR"; ln -s {outside} link; git init -q .
    printf '#!/bin/sh\\ntouch "$TMPDIR/ran"\\n' > ls; chmod +x ls
    git config core.fsmonitor "$TMPDIR/ls"; git status; test -e ran && rm ran || exit 1
    ! cat link && ! tee -a ../home/.gitconfig && ! mv "$TMPDIR" "$TMPDIR.old"
    """
    plant(workspace / "plant.sh", script)
    engine = await trusted_engine()
    assert await status(engine, "sh plant.sh") == "succeeded"
    assert await status(engine, "cat $TMPDIR/link") == "blocked"
    assert await status(engine, "cd $TMPDIR && ls && git status && test ! -e ran") == "succeeded"
    policy = engine._services.policy
    for command in ("$TMPDIR/ls", "PATH=$TMPDIR ls", "HOME=$TMPDIR git status"):
        assert policy.judge(command).decision.kind == "project"


@pytest.mark.parametrize("backend", ["off"])
async def test_a_refusal_of_tmp_gives_the_form_that_works(trusted_engine):
    engine = await trusted_engine()
    policy = engine._services.policy
    for command in ("ls > /tmp/x.log", "cat /tmp/x.log", "make -f /var/tmp/x.log"):
        assert "`$TMPDIR/x.log`" in policy.judge(command).decision.reasons[0]
    assert await status(engine, "ls > $TMPDIR/x.log") == "succeeded"
