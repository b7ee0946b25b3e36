"""Setting a ledger aside, sound or damaged, and starting one that cites it under new keys.

Several files cannot be swapped at once, so the new ledger is first made whole in a draft folder.
Renaming that folder to `archiving` is the commit point. From then on no writer opens the home, and
whoever archives next carries on from where the files stand:

1. The old files move to `archiving/old`, which then becomes `archive/NAME`.
2. The new files move out of `archiving`, which is then removed.
"""

import os
import re
import shutil
import sqlite3
from contextlib import closing, suppress
from datetime import datetime, timezone
from hashlib import sha256
from pathlib import Path

from ledger.errors import Problem, Refusal
from ledger.files import atomic_file, sync_folder
from ledger.format.checkpoint import (
    BadCheckpoint,
    Checkpoint,
    VerifierKey,
    parse_note,
    to_base64,
)
from ledger.store.home import FileLock, Home
from ledger.store.reader import Reader, connect, no_ledger, storage_problem
from ledger.store.signing import read_note_file
from ledger.store.space import release_reserve_if_full
from ledger.store.writer import Writer

_ORIGIN = re.compile("term-mcp/[0-9a-f]{32}")


def check_archivable(home: Home) -> None:
    if not any(map(os.path.lexists, (*_files(home), home.archiving))):
        raise no_ledger(home.path)
    if home.owners.is_dir() and any(map(home.is_alive, os.listdir(home.owners))):
        raise Refusal(
            "ledger_in_use",
            "Another term-mcp process is using this ledger. Nothing was archived. Stop every "
            "server, including those that MCP hosts started, and try again.",
        )


def archive(path: Path) -> Path:
    """Returns the folder that now holds the old ledger."""
    home = Home(path)
    try:
        check_archivable(home)
        release_reserve_if_full(home)
        if _has_database(home):
            # Where the ledger is sound, close its lost runs and sign its last events.
            with suppress(Problem), Writer(path) as writer:
                writer.sign()
        with closing(FileLock(home.lock)) as lock, lock:
            check_archivable(home)
            draft = home.archiving.with_suffix(".tmp")
            shutil.rmtree(draft, ignore_errors=True)
            if not home.archiving.exists():
                _prepare(home, draft)
                _move(draft, home.archiving)
            folder = _swap(home)
            _move(home.archiving, draft)
            shutil.rmtree(draft)
            return folder
    except OSError as error:
        raise storage_problem(home, error) from error


def _prepare(home: Home, draft: Path) -> None:
    last = _last_checkpoint(home)
    previous = (last.origin, last.size, to_base64(last.root)) if last else None
    Writer(draft, previous=previous).close()
    (draft / "old").mkdir(mode=0o700)
    with atomic_file(draft / "name") as file:
        file.write(f"{datetime.now(timezone.utc):%Y-%m-%dT%H%M%SZ}-{os.urandom(2).hex()}".encode())


def _swap(home: Home) -> Path:
    old, folder = home.archiving / "old", home.archives / (home.archiving / "name").read_text()
    if old.exists():
        # The database leaves first and arrives last, so no reader opens one without its WAL.
        for file in filter(os.path.lexists, _files(home)):
            _move(file, old / file.name)
        home.archives.mkdir(mode=0o700, exist_ok=True)
        _move(old, folder)
    for file in filter(os.path.lexists, reversed(_files(Home(home.archiving)))):
        _move(file, home.path / file.name)
    return folder


def _files(home: Home) -> list[Path]:
    suffixes = ("", "-wal", "-shm", "-journal")
    databases = [Path(f"{db}{end}") for db in (home.database, home.saved_files) for end in suffixes]
    return [*databases, home.checkpoint, home.signing_key, home.receipt_key]


def _move(source: Path, target: Path) -> None:
    source.rename(target)
    for folder in {target.parent, source.parent}:
        sync_folder(folder)


def _has_database(home: Home) -> bool:
    # On opening an emptied database, SQLite deletes the WAL, which may be all that is left.
    return home.database.is_file() and home.database.stat().st_size > 0


def _last_checkpoint(home: Home) -> Checkpoint | None:
    """The largest that survives, in the file or the database. Failing both, the empty tree."""
    notes, key = [], None
    with suppress(OSError):
        notes.append(read_note_file(home) or "")
    if _has_database(home):
        unreadable = suppress(sqlite3.Error, Problem, ValueError)
        with unreadable, closing(Reader(home, connect(home.database, "mode=ro"))) as reader:
            with unreadable:
                notes.append(reader.note())
            key = VerifierKey.parse(reader.genesis().key)
    found = [Checkpoint(key.origin, 0, sha256().digest())] if key else []
    for note in notes:
        with suppress(BadCheckpoint):
            found.append(key.open(note) if key else parse_note(note)[0])
    # The origin goes into a public body, which holds no free text.
    ours = [checkpoint for checkpoint in found if _ORIGIN.fullmatch(checkpoint.origin)]
    return max(ours, key=lambda checkpoint: checkpoint.size, default=None)
