"""Pipelines, redirects, input and output."""

import asyncio
import os
import signal

import pytest

from ledger.sandbox.spawn import Redirect
from tests.ledger.sandbox.harness import until

pytestmark = pytest.mark.anyio


async def test_a_pipeline_reports_each_stage(start, backend, writes):
    box = await start(backend)
    stages = box.spawn("yes"), box.spawn("head", "-2"), box.spawn("sh", "-c", "cat; exit 143")
    result = await box.pipeline(*stages, writes=writes)
    assert (result.codes, result.stdout, result.stderr) == ((-signal.SIGPIPE, 0, 143), "y\ny\n", "")
    assert (await box.sh("kill -TERM $$", writes=writes)).code == -signal.SIGTERM


async def test_no_stdin_is_an_immediate_end(start, writes):
    box = await start()
    result = await box.pipeline(box.spawn("grep", "foo"), writes=writes)
    assert (result.code, result.stdout) == (1, "")


@pytest.mark.parametrize("size", [10, 900_000])
async def test_pipelines_share_one_stdin(start, writes, size):
    box = await start()
    job, output = box.job(writes, stdin=b"first\n" + b"x" * size)
    await job.pipeline([box.spawn("sh", "-c", 'read line; echo "$line"')])
    await job.pipeline([box.spawn("cat"), box.spawn("wc", "-c")])
    await job.pipeline([box.spawn("cat"), box.spawn("wc", "-c")])
    await job.close()
    assert output["stdout"].split() == [b"first", b"%d" % size, b"0"]


async def test_arguments_variables_and_cwd_arrive_byte_for_byte(start):
    box = await start()
    odd = os.fsdecode(b"caf\xe9 \xf0\x9f\x99\x82")
    (box.workspace / odd).mkdir()
    script = 'printf "%s|" "$1" "$2" "$ODD" "$PWD"; printf "\\0"'
    cwd = f"{box.workspace}/{odd}"
    spawn = box.spawn("sh", "-c", script, "sh", "", odd, cwd=cwd, variables=(("ODD", odd),))
    assert (await box.pipeline(spawn)).stdout == f"|{odd}|{odd}|{cwd}|\0"


async def test_redirects_apply_in_order(start, backend):
    box = await start(backend)

    async def run(*redirects):
        script = "cat; echo out; echo err >&2"
        spawn = box.spawn("sh", "-c", script, redirects=tuple(Redirect(*r) for r in redirects))
        result = await box.pipeline(spawn, writes=True)
        return result.stdout, result.stderr

    assert await run((1, "write", "a"), (2, "duplicate", 1)) == ("", "")
    assert await run((2, "duplicate", 1), (1, "append", "a")) == ("err\n", "")
    assert await run((0, "read", "a"), (2, "write", "/dev/null")) == ("out\nerr\nout\nout\n", "")
    assert await run((2, "duplicate", 1), (1, "write", "/dev/null")) == ("err\n", "")
    assert await run((1, "append", "/dev/stderr")) == ("", "out\nerr\n")
    swap = (3, "duplicate", 1), (1, "duplicate", 2), (2, "duplicate", 3)
    assert await run(*swap) == ("err\n", "out\n")
    assert await run((0, "data", b"x" * 200_000)) == ("x" * 200_000 + "out\n", "err\n")


@pytest.mark.parametrize(
    ("argv", "fields", "code", "message"),
    [
        (["no-such-program"], {}, 127, "no-such-program: command not found"),
        (["./absent"], {}, 127, "./absent: No such file or directory"),
        (["./orphan"], {}, 127, "./orphan: its interpreter was not found"),
        (["./README.md"], {}, 126, "./README.md: Permission denied"),
        (["echo", "a\0b"], {}, 126, "echo: embedded null byte"),
        (["echo", "x" * 200_000], {}, 126, "echo: Argument list too long"),
        (["true"], {"cwd": "/absent"}, 1, "cd: /absent: No such file or directory"),
        (["cat"], {"redirects": (Redirect(0, "read", "absent"),)}, 1, "absent: No such file"),
        (["echo"], {"redirects": (Redirect(1, "write", "new"),)}, 1, "new: Read-only file system"),
    ],
)
async def test_what_cannot_start_is_reported_as_a_shell_would(start, argv, fields, code, message):
    box = await start()
    (box.workspace / "orphan").write_text("#!/absent\n")
    (box.workspace / "orphan").chmod(0o755)
    result = await box.pipeline(box.spawn(*argv, **fields), box.spawn("echo", "next"))
    assert (result.codes, result.stdout) == ((code, 0), "next\n")
    assert result.stderr.startswith(f"term-mcp: {message}")


async def test_a_script_without_an_interpreter_line_runs_in_sh(start):
    box = await start()
    (box.workspace / "plain").write_text('echo "got $1"\n')
    (box.workspace / "plain").chmod(0o755)
    assert (await box.pipeline(box.spawn("./plain", "it"), writes=True)).stdout == "got it\n"


async def test_captured_output_is_cut_and_kept_apart(start, writes):
    box = await start()
    job, output = box.job(writes)
    noisy = box.spawn("sh", "-c", "seq 100000; echo warning >&2")
    assert (await job.pipeline([noisy], capture_bytes=6)).captured == b"1\n2\n3\n"
    assert (await job.pipeline([box.spawn("echo", "shown")])).captured == b""
    job.emit("stderr", b"ours\n")
    await job.close()
    assert output == {"stdout": b"shown\n", "stderr": b"warning\nours\n"}


async def test_one_long_line_arrives_whole(start):
    result = await (await start()).sh("head -c 5000000 /dev/zero | tr '\\0' x")
    assert result.stdout == "x" * 5_000_000


async def test_reads_overlap_and_keep_their_output_apart(start, backend):
    box = await start(backend)
    # Each waits until all have started, so they can only finish side by side.
    script = """mkdir -p $TMPDIR/started; cd $TMPDIR/started; touch {0}
        until set -- *; [ $# = 32 ]; do sleep 0.2; done; seq {0}000"""
    results = await asyncio.gather(*(box.sh(script.format(n)) for n in range(1, 33)))
    for number, result in enumerate(results, 1):
        assert result.stdout.split() == [str(n + 1) for n in range(number * 1000)]


async def test_a_redirect_that_blocks_holds_up_nothing_else(start):
    box = await start()
    os.mkfifo(box.workspace / "fifo")
    job, _ = box.job()
    spawn = box.spawn("cat", redirects=(Redirect(0, "read", "fifo"),))
    blocked = asyncio.create_task(job.pipeline([spawn]))
    for _ in range(2):
        assert (await box.sh("echo alive")).stdout == "alive\n"
    job.stop()
    assert (await blocked).exit_codes[0] < 0
    await job.close()


async def test_commands_inherit_no_descriptor_and_no_ignored_signal(start, backend, writes):
    before = signal.signal(signal.SIGQUIT, signal.SIG_IGN)
    try:
        box = await start(backend)
        for redirects in ((), (Redirect(0, "read", "README.md"),)):
            listing = box.spawn("ls", "/proc/self/fd", redirects=redirects)
            assert (await box.pipeline(listing, writes=writes)).stdout.split() == list("0123")
            masks = box.spawn("grep", "^Sig[IB]", "/proc/self/status", redirects=redirects)
            words = (await box.pipeline(masks, writes=writes)).stdout.split()
            assert [int(mask, 16) & 0x7FFFFFFF for mask in words[1::2]] == [0, 0]
    finally:
        signal.signal(signal.SIGQUIT, before)


async def test_a_redirect_cannot_name_the_launchers_descriptors(start):
    box = await start()
    by_number = [Redirect(1, "duplicate", fd) for fd in range(3, 40)]
    by_path = [Redirect(1, "write", f"/proc/self/fd/{fd}") for fd in range(3, 40)]
    spawns = [box.spawn("echo", redirects=(redirect,)) for redirect in by_number + by_path]
    assert set((await box.pipeline(*spawns)).codes) == {1}


async def test_the_launcher_leaks_no_descriptors(start):
    box = await start("off")
    launcher = int((await box.sh("echo $PPID")).stdout)
    if not os.access(f"/proc/{launcher}/fd", os.R_OK):
        pytest.skip("only root can count the launcher's descriptors")

    def count():
        return len(os.listdir(f"/proc/{launcher}/fd"))

    # A job's pipes are closed just after its end is reported, so a count may be a few too high.
    before = count()
    for stdin in (b"", b"input") * 10:
        await box.pipeline(box.spawn("cat"), box.spawn("absent"), box.spawn("cat"), stdin=stdin)
    await until(lambda: count() <= before)
