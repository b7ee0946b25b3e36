"""A network of the tests' own: namespaces with no way out, in which term-mcp and its peers run.

Every address and name below exists only in there, so even a guard that fails reaches nothing else.
"""

import json
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

NAMES = {
    "localhost": "127.0.0.1",
    "listed.test": "192.0.2.10",
    "files.listed.test": "192.0.2.10",
    "other.test": "192.0.2.11",
    "third.test": "192.0.2.11",
    "loopback.listed.test": "127.0.0.1",
    "link.listed.test": "169.254.7.7",
}
_SET_UP = """
set -e
PATH=$PATH:/usr/sbin:/sbin
ip link set lo up
for address in 192.0.2.10 192.0.2.11 192.0.2.53 169.254.7.7; do ip address add $address dev lo; done
for name in hosts resolv.conf nsswitch.conf; do mount --bind "$1/$name" /etc/$name; done
exec "$2" -I "$3" "$1"
"""


class World:
    def __init__(self, folder, pid):
        self.folder = folder
        self.site = folder / "site"
        self.certificate = folder / "ca.crt"
        self._read_up_to = 0
        namespaces = ["--user", "--net", "--mount", "--preserve-credentials", "--wd=."]
        # Programs run as an ordinary user, who cannot change the world.
        ordinary = ["unshare", "--map-user=1000", "--map-group=1000"]
        self.enter = [shutil.which("nsenter"), f"--target={pid}", *namespaces, *ordinary]

    def wrap(self, program):
        """The path of a script that runs `program` in the world, as the same process."""
        script = self.folder / f"in-world-{Path(program).name}"
        script.write_text(f'#!/bin/sh\nexec {shlex.join([*self.enter, str(program)])} "$@"\n')
        script.chmod(0o755)
        return str(script)

    def run(self, *argv):
        """As a program of the host, outside any sandbox."""
        return subprocess.run([*self.enter, *argv], capture_output=True, text=True, timeout=60)

    def forget(self):
        self._read_up_to = (self.folder / "log").stat().st_size

    def seen(self, kind):
        """What has reached the servers since `forget`."""
        lines = (self.folder / "log").read_bytes()[self._read_up_to :].splitlines()
        return [entry for entry in map(json.loads, lines) if entry.pop("kind") == kind]

    def reached(self):
        return {entry["to"] for entry in self.seen("tcp")}


@contextmanager
def running_world(folder):
    (folder / "site").mkdir()
    (folder / "site" / "hello").write_text("hello from the world\n")
    (folder / "hosts").write_text("".join(f"{at} {name}\n" for name, at in NAMES.items()))
    (folder / "resolv.conf").write_text("nameserver 192.0.2.53\noptions timeout:1 attempts:1\n")
    (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files dns\n")
    _write_certificate(folder)
    arguments = [folder, sys.executable, Path(__file__).with_name("servers.py")]
    argv = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-c", _SET_UP, "sh", *arguments]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as servers:
        if servers.stdout.readline() != b"ready\n":
            raise OSError("user and network namespaces, and `ip`")
        yield World(folder, servers.pid)


def _write_certificate(folder):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(timezone.utc)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "term-mcp tests")])
    hosts = x509.SubjectAlternativeName(map(x509.DNSName, [*NAMES, "far.test"]))
    day, public = timedelta(days=1), serialization.Encoding.PEM
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(hosts, critical=False)
        .sign(key, hashes.SHA256())
        .public_bytes(public)
    )
    private = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    (folder / "ca.crt").write_bytes(certificate)
    (folder / "server.pem").write_bytes(certificate + key.private_bytes(public, *private))
