"""Go's own `note` and `tlog` packages, as a verifier that shares no code with ours."""

import json
import os
import shutil
import subprocess
from base64 import b64encode
from pathlib import Path

import pytest
from blake3 import blake3

from ledger.engine import sessions
from ledger.format.checkpoint import Signer
from projections.verification.signed_ledger import signed_ledger
from tests.ledger import samples
from tests.projections.exports.samples import exported, key_of, parsed, record


@pytest.fixture(scope="module")
def go_check(tmp_path_factory):
    if not shutil.which("go"):
        if os.environ.get("CI") == "true":
            pytest.fail("CI needs `go` on PATH")
        pytest.skip("needs `go` on PATH")
    folder = tmp_path_factory.mktemp("go")
    offline = {"GOPROXY": "off", "GOTOOLCHAIN": "local", "GOWORK": "off", "CGO_ENABLED": "0"}
    # Go needs a cache, and finds none without a home folder.
    cache = {} if "HOME" in os.environ else {"GOCACHE": str(folder / ".cache")}

    def go(*arguments):
        env = {**os.environ, **offline, **cache}
        done = subprocess.run(
            ["go", *arguments], cwd=folder, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    sumdb = Path(go("env", "GOROOT"), "src/cmd/vendor/golang.org/x/mod/sumdb")
    for package in ("note", "tlog"):
        (folder / package).mkdir()
        for source in (sumdb / package).glob("*.go"):
            shutil.copyfile(source, folder / package / source.name)
    shutil.copy(Path(__file__).with_name("go_verifier") / "main.go", folder)
    go("mod", "init", "verifier")
    go("build", "-buildvcs=false", "-o", "verifier", ".")

    def check(key, note, records):
        text = json.dumps({"key": str(key), "note": note, "records": records})
        return subprocess.run([folder / "verifier"], input=text, capture_output=True, text=True)

    return check


def from_bundle(data):
    header, *lines = parsed(data)
    return header["checkpoint"], [
        {
            "index": line["index"],
            "data": encoded(blake3(bytes.fromhex(line["prev"]) + line["public"].encode()).digest()),
            "proof": line["proof"],
        }
        for line in lines
        if "proof" in line
    ]


def encoded(data):
    return b64encode(data).decode()


def test_go_accepts_every_proof_as_the_ledger_grows(go_check, home):
    def grow(t, size):
        while t.size < size:
            sessions.enter(t, sessions.Session.mint(), samples.AGENT, samples.WORKSPACE)

    # On, before and after the edges of stored tiles.
    for size in (1, 2, 7, 255, 256, 257, 512, 769, 1030):
        record(home, lambda t, _, size=size: grow(t, size))
        with signed_ledger(home) as ledger:
            records = [
                {"index": at, "data": encoded(leaf), "proof": list(map(encoded, ledger.proof(at)))}
                for at, leaf in enumerate(ledger.reader.leaves(0, size))
            ]
        done = go_check(key_of(home), (home / "checkpoint").read_text("utf-8"), records)
        assert (done.stdout, done.stderr) == (f"{size} of {size}\n", "")


def test_go_accepts_a_bundle_and_rejects_it_when_changed(go_check, home):
    record(home, lambda t, engine: [samples.add_run(t, engine) for _ in range(60)])
    key = key_of(home)
    note, records = from_bundle(exported(home, "bundle", True, statuses=("succeeded",)))
    assert go_check(key, note, records).stdout == "60 of 361\n"
    assert "invalid signature" in go_check(key, note.replace("\n361\n", "\n360\n"), []).stderr
    assert "no verifiable" in go_check(Signer(key.origin, bytes(32)).key, note, []).stderr
    for change in ({"index": records[0]["index"] + 1}, {"data": encoded(bytes(32))}):
        assert "invalid transparency proof" in go_check(key, note, [records[0] | change]).stderr
