"""The read forms of archivers and toolchains, against the real programs."""

import gzip
import shutil
import tarfile
import zipfile

import pytest

from tests.support import git

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    "command",
    [
        "tar -tzvf p.tgz; tar tf p.tgz inner; tar --list --file=p.tgz; cat p.tgz | tar -tz",
        "unzip -l p.zip; unzip -p p inner; unzip -qt p.zip; unzip -v p.zip",
        "gzip -dc p.gz; gunzip -c p; zcat p.gz; gzip -l p.gz; gunzip -t p.gz; gzip -c a | zcat",
        "xz -c a | xzcat; xz -c a | unxz -t; xz -c a | xz -dc",
        "bzip2 -c a | bzcat; bzip2 -c a | bunzip2 -t",
    ],
)
async def test_archives_are_read_and_nothing_changes(terminal, files, command):
    if not shutil.which(program := command.split()[0]):
        pytest.skip(f"needs {program}")
    with tarfile.open(files / "p.tgz", "w:gz") as tar, zipfile.ZipFile(files / "p.zip", "w") as zip:
        tar.add(files / "a", "inner")
        zip.write(files / "a", "inner")
    (files / "p.gz").write_bytes(gzip.compress(b"packed\n"))
    before = git(files, "status", "--short")
    result = await terminal.agrees_with_bash(command)
    assert result.stdout and result.exit_code == 0
    assert git(files, "status", "--short") == before


@pytest.mark.parametrize(("command", "link"), [("zcat p", "p.gz"), ("unzip -p p", "p.zip")])
def test_the_name_that_the_program_completes_is_judged(decide, files, command, link):
    (files / link).symlink_to(files.parent / "x")
    assert decide(command).codes == ("outside_workspace",)


async def test_a_version_is_a_read_only_from_a_system_folder(make_terminal, files, monkeypatch):
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    terminal = await make_terminal()
    assert "bash" in (await terminal.agrees_with_bash("bash --version")).stdout
    for command in ("bash --version x", "./bash --version", "PATH=. bash --version", "go --help"):
        assert terminal.policy.judge(command).decision.kind == "project", command
    for folder in (files / "node_modules/.bin", files.parent / "shims"):
        folder.mkdir(parents=True)
        (folder / "bash").touch(0o755)
        monkeypatch.setenv("PATH", f"{files.parent}/shims:/usr/bin:/bin")
        assert (await make_terminal()).policy.judge("bash --version").decision.kind == "project"
        (folder / "bash").unlink()
