import pytest

from tests.ledger.redaction.test_redaction import GITHUB, MARK, OPAQUE
from tests.transport.mcp.harness import Stdio

CONF = f'DEBUG = True\nTOKEN = "{GITHUB}"\npassword = "{OPAQUE}"\nDB = "pg://app:{OPAQUE}@db"\n'


@pytest.fixture
def run(workspace):
    (workspace / "conf.py").write_text(CONF)
    client = Stdio(APPROVAL_MODE="trusted")
    yield lambda command, **more: client.fields("run", command=command, **more)
    client.close()


def test_text_that_was_read_redacted_is_not_written_back(run, workspace):
    read = run("cat conf.py")
    assert read["redacted"] == 3
    text = read["stdout"] + "PORT = 1\n"
    assert run(f"cat > draft <<'EOF'\n{text}EOF")["status"] == "succeeded"
    for command in (
        f"cat > conf.py <<'EOF'\n{text}EOF",
        f"cat <<'EOF' | tee conf.py\n{text}EOF",
        f"f=conf.py; cat > $f <<'EOF'\n{text}EOF",
        f"python3 - <<'EOF'\nopen('conf.py', 'w').write({text!r})\nEOF",
        f"echo 'RENAMED = \"{MARK}\"' > conf.py",
        f"sed -i '2c TOKEN = \"{MARK}\"' conf.py",
        "mv draft conf.py",
        "cat draft > conf.py",
    ):
        assert run(command)["status"] == "blocked", command
    refused = run("cat > conf.py", stdin=text)
    assert "(lines 2, 3, 4)" in refused["reasons"][0] and "sed -i" in refused["reasons"][0]
    assert (workspace / "conf.py").read_text() == CONF


def test_edits_around_the_values_and_source_with_the_mark_are_written(run, workspace):
    for command in (
        "sed -i s/True/False/ conf.py",
        f"echo 'MARK = \"{MARK}\"' >> conf.py",
        f"echo 'TOKEN = \"{MARK}\"' > test_log.py",
        f"echo 'TOKEN = \"{MARK}\" # again' > test_log.py",
        "cp conf.py copy.py",
    ):
        assert run(command)["status"] == "succeeded", command
    assert (
        workspace / "conf.py"
    ).read_text() == f'{CONF.replace("True", "False")}MARK = "{MARK}"\n'
    assert "redacted" not in run("cat test_log.py")
