import os

import pytest

from ledger.engine.planning import StalePlan
from projections.display.approval_view import review, review_lines

pytestmark = pytest.mark.anyio
SECRET = "hunter2-" + "9f8e7d6c5b4a"


def fields(story):
    found = {}
    for label, text in review_lines(review(story)):
        found.setdefault(label or list(found)[-1], []).append(text)
    return found


def heredoc(start, text):
    return f"{start} <<'EOF'\n{text}EOF\n"


async def test_a_request_leads_with_who_where_what_and_undo(desks, workspace):
    (workspace / "node_modules").mkdir()
    (workspace / "big").write_text("x" * 2000)
    desk = await desks(ALLOW_NETWORK="true", MAX_SAVED_FILE_BYTES=1000)
    shown = fields(await desk.submit("mv README.md src/b"))
    assert list(shown)[:4] == ["Asked by", "Folder", "Touches", "Undo"]
    assert shown["Touches"] == ["README.md, src/b"] and shown["Undo"][0].startswith("yes")
    assert fields(await desk.submit("rm -r node_modules big src"))["Undo"] == [
        "partly: NOT node_modules, big"
    ]
    shown = fields(await desk.submit("make"))
    assert shown["Touches"] == ["any file in the workspace; the network"]
    assert shown["Undo"] == ["partly: NOT what it sends"]
    unsaved = await desks(SAVE_FILES="false")
    assert fields(await unsaved.submit("rm README.md"))["Undo"][0].startswith("NO")


async def test_a_heredoc_is_shown_once_as_a_diff_and_nothing_runs(desk, workspace):
    lines = [f"line {number}\n" for number in range(100)]
    (workspace / "long.txt").write_text(old := "".join(lines))
    new = old.replace("line 50\n", "changed $(id)\n")
    command = heredoc("cat > long.txt", new) + heredoc("cd src && tee -a app.py", "more\n")
    story = await desk.submit(command + heredoc("cat > new", "first\n") + "touch after")
    shown = fields(story)
    assert [line for line in shown["Diff"] if line[0] not in " @"] == [
        *("File long.txt (changed)", "-line 50", "+changed $(id)"),
        *("File src/app.py (changed)", "+more", "File src/new (new)", "+first"),
    ]
    text = str(shown)
    assert text.count("changed $(id)") == text.count("first") == 1 and "line 10" not in text
    assert shown["Command"][-1] == "touch after" and (workspace / "long.txt").read_text() == old
    assert (await desk.finish(await desk.approve(story))).plan.status == "succeeded"
    assert (workspace / "long.txt").read_text() == new


async def test_a_command_that_looks_like_the_heredoc_stays_in_view(desk):
    shown = fields(await desk.submit("cat > a <<-EOF\n\trm README.md\nEOF\nrm README.md\n"))
    assert shown["Command"] == ["cat > a <<-EOF", "[shown as a diff]", "EOF", "rm README.md"]


async def test_without_a_true_diff_the_text_is_shown_once(desk, workspace):
    (workspace / ".env").write_text("HIDDEN=short\n")
    (workspace / "binary").write_bytes(b"\0\xff")
    os.mkfifo(workspace / "pipe")
    (workspace / "link").symlink_to(".env")
    starts = [f"cat > {name}" for name in (".env", "binary", "pipe", "link", "src")]
    for start in (*starts, "python", "cat -n > a", "cat 2> a", "sort > a", "set -e; cat > a"):
        shown = fields(await desk.submit(heredoc(start, "one\nmarker\n")))
        assert "Diff" not in shown and "HIDDEN" not in str(shown), start
        assert str(shown).count("marker") == 1, start


async def test_a_diff_is_redacted(desk, workspace, home):
    (workspace / "config.py").write_text(f'password = "{SECRET}"\n')
    shown = fields(await desk.submit(heredoc("cat > config.py", "pass\n")))
    assert '-password = "[REDACTED]"' in shown["Diff"]
    assert not any(SECRET.encode() in path.read_bytes() for path in home.glob("ledger.db*"))


async def test_code_dressed_up_as_a_secret_stays_in_view(desk):
    text = "echo https://me:aB3x;reboot;9zzQ@example.invalid\n"
    assert ";" not in desk.engine.redactor().text(text)
    shown = fields(await desk.submit(heredoc("cat > run.sh", text)))
    assert "Diff" not in shown and shown["Command"][1].count(";") == 2


async def test_lines_that_the_approver_never_saw_are_not_overwritten(desk, workspace):
    replaces = await desk.approve(await desk.submit(heredoc("cat > README.md", "new\n")))
    appends = await desk.approve(await desk.submit(heredoc("cat >> README.md", "end\n")))
    (workspace / "README.md").write_text("an hour's work\n")
    with pytest.raises(StalePlan, match=r"README\.md has changed"):
        await desk.finish(replaces)
    await desk.finish(appends)
    assert (workspace / "README.md").read_text() == "an hour's work\nend\n"
