import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ledger.errors import BadInput, Problem
from ledger.store.writer import Writer
from ledger.upkeep import deletion
from ledger.upkeep.backup import back_up
from tests.ledger import samples


def copy(writer, folder):
    return back_up(writer.home.path, folder, lambda done, total: None)


def test_copies_taken_while_a_server_writes_are_whole_prefixes(home, tmp_path):
    stop = threading.Event()

    def serve():
        with Writer(home) as server:
            while not stop.wait(0.001):
                server.transact(lambda t: samples.add_run(t, server.id))
                server.sign()

    with Writer(home) as writer, ThreadPoolExecutor() as pool:
        serving, sizes = pool.submit(serve), set()
        try:
            while len(sizes) < 8 and not serving.done():
                folder = tmp_path / os.urandom(8).hex()
                sizes.add(size := copy(writer, folder))
                with Writer(folder) as restored:
                    assert (folder / "checkpoint").read_text() == restored.reader.note()
                    assert list(restored.reader.rows(0, 1 << 40)) == list(
                        writer.reader.rows(0, size)
                    )
                    restored.transact(lambda t: samples.add_run(t, "restored"))
        finally:
            stop.set()
        serving.result()


def test_a_copy_is_private_and_holds_keys_and_rules_but_no_erased_text(home, tmp_path):
    folder = tmp_path / "it's 100% a?b#c"
    folder.mkdir(mode=0o755)
    with Writer(home) as writer:
        (home / "policy.toml").write_text("# mine\n")
        story = writer.transact(lambda t: samples.add_run(t, writer.id, "echo hunter2"))
        writer.transact(lambda t: deletion.erase(t, story.plan.id, samples.PERSON))
        copy(writer, folder)
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert b"hunter2" not in files.pop("ledger.db")
    names = ("checkpoint", "signing.key", "receipt.key", "policy.toml")
    assert files == {name: (home / name).read_bytes() for name in names}
    assert folder.stat().st_mode & 0o777 == 0o700
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o600}


def test_nothing_is_overwritten_or_put_inside_the_home(home, tmp_path):
    (tmp_path / "file").write_text("mine")
    with Writer(home) as writer:
        (tmp_path / "link").symlink_to(home)
        for folder in (tmp_path, tmp_path / "file", home / "copy", tmp_path / "link" / "copy"):
            with pytest.raises(BadInput):
                copy(writer, folder)
    assert (tmp_path / "file").read_text() == "mine"
    assert not (home / "copy").exists()


def test_a_failed_copy_leaves_nothing(home, tmp_path):
    with Writer(home) as writer:
        (home / ".env").mkdir()
        with pytest.raises(Problem, match="No backup was made"):
            copy(writer, tmp_path / "copy")
    assert not (tmp_path / "copy").exists()
