"""A PostgreSQL server of the tests' own, on a socket in a temporary folder and on no port."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import psycopg

ADMIN = "admin"
PASSWORD = "s3cret-of-the-tests"
MISSING = "PostgreSQL's server is not installed: apt-get install postgresql"


def programs():
    """The folder with initdb and postgres, or None."""
    debian = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    newest = max(debian, key=lambda path: float(path.parts[-3]), default=shutil.which("initdb"))
    return newest and Path(newest).resolve().parent


class Server:
    def __init__(self, folder, settings):
        self.folder = folder
        self._settings = settings
        self._process = None
        self._as_user = {}
        # PostgreSQL refuses to run as root.
        if os.geteuid() == 0:
            user = pwd.getpwnam("nobody")
            os.chown(folder, user.pw_uid, user.pw_gid)
            self._as_user = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}

    def create(self):
        (self.folder / "password").write_text(PASSWORD)
        (self.folder / "password").chmod(0o644)
        options = ["--no-sync", "--no-locale", "--encoding=UTF8", "--auth=scram-sha-256"]
        initdb = self._spawn("initdb", *options, "--pwfile=password", f"--username={ADMIN}")
        assert initdb.wait() == 0, self.log()

    def start(self):
        settings = {"listen_addresses": "", "unix_socket_directories": self.folder}
        options = (f"--{name}={value}" for name, value in (settings | self._settings).items())
        self._process = self._spawn("postgres", "-p", "5432", *options)
        deadline = time.monotonic() + 60
        while True:
            try:
                return self.connect("postgres").close()
            except psycopg.OperationalError:
                assert self._process.poll() is None and time.monotonic() < deadline, self.log()
                time.sleep(0.02)

    def stop(self):
        """Without a clean shutdown, so that the next start has to recover."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()
            self._process = None

    def url(self, database, role=ADMIN, password=PASSWORD):
        return f"postgresql://{role}:{password}@{quote(str(self.folder), safe='')}:5432/{database}"

    def connect(self, database, role=ADMIN):
        return psycopg.connect(self.url(database, role), autocommit=True)

    def add_role(self, name, options=""):
        with self.connect("postgres") as admin:
            admin.execute(f"CREATE ROLE {name} LOGIN PASSWORD '{PASSWORD}' {options}")

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def _spawn(self, program, *arguments):
        with open(self.folder / "log", "ab") as log:
            return subprocess.Popen(
                [programs() / program, "-D", "data", *arguments],
                cwd=self.folder,
                env={"LC_ALL": "C", "PATH": os.defpath},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **self._as_user,
            )


@contextmanager
def running_server(**settings):
    assert programs(), MISSING
    # A socket's path is short, and TMPDIR may be closed to the server's user.
    with tempfile.TemporaryDirectory(prefix="term-mcp-pg-", dir="/tmp") as folder:
        server = Server(Path(folder), settings)
        # PGHOSTADDR or PGSERVICE could send a connection to somebody's real server.
        ambient = {name: os.environ.pop(name) for name in list(os.environ) if name[:2] == "PG"}
        try:
            server.create()
            server.start()
            yield server
        finally:
            server.stop()
            os.environ.update(ambient)
