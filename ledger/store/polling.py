"""Learning that some process has committed to the ledger. SQLite tells only those who ask."""

import os
import sqlite3
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import anyio

from ledger.store.home import Home
from ledger.store.reader import Reader, storage_problem

if TYPE_CHECKING:
    import aiosqlite


class ChangePoller:
    """Asks on aiosqlite's thread, so a slow disk holds up no event loop. Use it with `aclosing`."""

    def __init__(self, path: Path, interval_s: float) -> None:
        self._home = Home(path)
        self._interval_s = interval_s
        self._connection: aiosqlite.Connection | None = None
        self._file: tuple[int, int] | None = None
        self._connections_made = 0

    async def next_version(self) -> object:
        """The version after one interval."""
        await anyio.sleep(self._interval_s)
        return await self.version()

    async def version(self) -> object:
        """It equals an earlier one only if nothing changed since."""
        # The ledger may not exist yet, and `ledger archive` replaces its file.
        if self._file != (file := self._file_identity()):
            await self.aclose()
            self._file = file
        if file is None:
            return None
        try:
            connection = self._connection or await self._connect()
            rows = await connection.execute_fetchall("PRAGMA data_version")
        except sqlite3.Error as error:
            raise storage_problem(self._home, error) from error
        return self._connections_made, *rows

    async def aclose(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with anyio.CancelScope(shield=True):
                await connection.close()

    async def _connect(self) -> "aiosqlite.Connection":
        # Most commands end before the first poll, and so never pay for this import.
        from aiosqlite import Connection

        with anyio.CancelScope(shield=True):
            connection: Connection = await Connection(lambda: Reader.open(self._home.path).db, 1)
        self._connection = connection
        self._connections_made += 1
        return connection

    def _file_identity(self) -> tuple[int, int] | None:
        """None until the first checkpoint shows that the database has its tables."""
        with suppress(OSError):
            if self._home.checkpoint.exists():
                status = os.stat(self._home.database)
                return status.st_dev, status.st_ino
        return None
