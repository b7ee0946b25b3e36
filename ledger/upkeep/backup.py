"""A copy of the ledger, taken while others write, that serves as a TERM_MCP_HOME of its own."""

import os
import sqlite3
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.parse import quote

from ledger.errors import BadInput, Problem
from ledger.files import atomic_file, sync_folder
from ledger.store.home import Home, read_key
from ledger.store.reader import Reader, connect
from ledger.store.signing import write_note_file
from ledger.store.transaction import Transaction
from ledger.store.writer import Writer
from ledger.workspace.store import FileStore, removal_lock, size_on_disk

# Without these, a restored folder would run under the default rules.
_OPERATOR_FILES = ("policy.toml", ".env")
_STEPS_PER_REPORT = 200_000


def back_up(home: Path, folder: Path, progress: Callable[[int, int], None]) -> int:
    """Returns the number of events in the copy. A failure leaves none of it behind."""
    with Writer.existing(home) as writer:
        return _back_up(writer, folder, progress)


def _back_up(writer: Writer, folder: Path, progress: Callable[[int, int], None]) -> int:
    home = writer.home
    if Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(home.path)):
        raise BadInput(
            f"{folder} is inside TERM_MCP_HOME, so it would be lost with the ledger. "
            "Name a folder somewhere else."
        )
    read_key(home.receipt_key)
    # A later release may keep part of the record in files that this one would leave out.
    writer.transact(Transaction.require_known_features)
    writer.sign()
    size_bytes = writer.size_bytes() + size_on_disk(home.saved_files)
    try:
        # No content may expire between the copy of the ledger and that of the store.
        with ExitStack() as undo, closing(removal_lock(home)) as lock, lock:
            _claim(folder, undo)
            size = _copy(writer, Home(folder), undo, progress)
            undo.pop_all()
            return size
    except (sqlite3.Error, OSError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise Problem(
            f"Cannot write the backup to {folder}: {cause}. No backup was made. It takes up to "
            f"{size_bytes:,} bytes. Check the free space there, the path and its "
            "permissions; `term-mcp ledger verify` checks the ledger."
        ) from error


def _claim(folder: Path, undo: ExitStack) -> None:
    if not os.path.lexists(folder):
        folder.mkdir(mode=0o700, parents=True)
        undo.callback(folder.rmdir)
    elif not folder.is_dir() or any(folder.iterdir()):
        raise BadInput(
            f"{folder} already exists and is not an empty folder. Nothing was overwritten. "
            "Name a new folder."
        )
    folder.chmod(0o700)


def _copy(writer: Writer, copy: Home, undo: ExitStack, progress: Callable[[int, int], None]) -> int:
    # The database takes its name last, so a copy that was killed never passes for a whole one.
    home, partial = writer.home, copy.path / "ledger.db.partial"
    partial.touch(mode=0o600, exist_ok=False)
    # SQLite leaves its journal behind when the disk fills up.
    for draft in (partial, Path(f"{partial}-journal")):
        undo.callback(draft.unlink, missing_ok=True)
    undo.callback(copy.checkpoint.unlink, missing_ok=True)
    write_note_file(copy, writer.reader.note())
    total = home.database.stat().st_size
    writer.db.set_progress_handler(
        lambda: progress(partial.stat().st_size, total), _STEPS_PER_REPORT
    )
    try:
        # One snapshot, and only its live rows: no erased text comes along in unused space.
        writer.db.execute("VACUUM INTO ?", (f"file:{quote(os.fsencode(partial))}",))
    finally:
        writer.db.set_progress_handler(None, 0)
    with open(partial, "rb") as written:
        os.fsync(written.fileno())
    with closing(Reader(copy, connect(partial, "immutable=1"))) as snapshot:
        size = snapshot.size()
        write_note_file(copy, snapshot.note())
    if home.saved_files.exists():
        _copy_saved_files(home, copy, size, undo)
    for name in (home.signing_key.name, home.receipt_key.name, *_OPERATOR_FILES):
        if (home.path / name).exists():
            undo.callback((copy.path / name).unlink, missing_ok=True)
            with atomic_file(copy.path / name) as file:
                file.write((home.path / name).read_bytes())
    undo.callback(copy.database.unlink, missing_ok=True)
    partial.rename(copy.database)
    sync_folder(copy.path)
    sync_folder(copy.path.parent)
    return size


def _copy_saved_files(home: Home, copy: Home, size: int, undo: ExitStack) -> None:
    """Contents are stored before the events that name them, so this comes after the ledger."""
    copy.saved_files.touch(mode=0o600, exist_ok=False)
    for draft in (copy.saved_files, Path(f"{copy.saved_files}-journal")):
        undo.callback(draft.unlink, missing_ok=True)
    with closing(FileStore.open(home)) as store:
        store.db.execute("VACUUM INTO ?", (f"file:{quote(os.fsencode(copy.saved_files))}",))
    with closing(connect(copy.saved_files, "mode=rw")) as db:
        # The copy may be ahead of its ledger. It finds out again which batches that has.
        db.execute("UPDATE batches SET event = NULL WHERE event >= ?", (size,))
    with open(copy.saved_files, "rb") as written:
        os.fsync(written.fileno())
