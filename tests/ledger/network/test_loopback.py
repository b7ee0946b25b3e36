"""The loopback that commands share, and the ports that cross it in either direction."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from ledger.sandbox.launcher import tree
from tests import postgres
from tests.ledger.network.outcomes import destinations, python, run, until_printed
from tests.ledger.sandbox.harness import lacking
from tests.support import eventually, term_mcp
from tests.transport.console.conftest import WITHOUT_NETWORK

VITE = Path(__file__).with_name("vite") / "node_modules"
GET = "curl -sSf --max-time 60"


def serve(client, port, address="127.0.0.1"):
    command = f"{sys.executable} -u -m http.server --bind {address} {port}"
    return until_printed(client, client.fields("run", command=command, wait_seconds=0), "Serving")


def on_host(world, port):
    return world.run(*GET.split(), f"localhost:{port}/README.md").stdout


def descendants(client):
    processes = tree.living()
    roots = [each for each in processes if each.parent == client.process.pid]
    return tree.with_descendants(roots, processes)


def holders(client):
    commands = {pid: Path(f"/proc/{pid}/cmdline") for pid in descendants(client)}
    return [pid for pid, file in commands.items() if b"term-mcp-loopback" in _read(file)]


def _read(file):
    with suppress(OSError):
        return file.read_bytes()
    return b""


def in_namespace(name):
    pids = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            pids += [folder.name] * (os.readlink(folder / "ns" / "net") == name)
    return pids


def test_a_second_command_reaches_the_first_ones_server_and_nobody_else_does(start, world):
    client = start("false")
    run(client, "cat README.md")
    assert holders(client) == [], "a read starts nothing"
    serve(client, 8001)
    assert run(client, f"{GET} http://localhost:8001/README.md")["stdout"] == "# Sample\nhello\n"
    assert on_host(world, 8001) == ""
    other = run(start("false"), f"{GET} 127.0.0.1:8001", "failed")
    assert "localhost:PORT" in other["reasons"][0]
    run(client, f"{GET} http://localhost:8001/ http://listed.test/", "blocked")


def test_a_program_that_sends_localhost_to_the_proxy_stays_on_the_private_loopback(start, world):
    client = start("listed")
    serve(client, 8080)
    fields = run(client, f"{GET} --noproxy '' http://localhost:8080/README.md")
    assert (fields["stdout"], destinations(fields)) == ("# Sample\nhello\n", {})
    unserved = run(client, "curl -s --noproxy '' http://localhost:8081/")["stdout"]
    assert "private loopback" in unserved and "localhost:PORT" in unserved
    assert world.reached() == set()


def test_what_a_command_wrote_to_a_service_just_before_it_ended_still_arrives(start, world):
    client = start("listed", allowed_hosts=["localhost:7000", "localhost:80"])
    send = "create_connection(('127.0.0.1', 7000)).send(b'0\\nlast words')"
    fields = run(client, python(f"import os, socket; socket.{send}; os._exit(0)"))
    assert destinations(fields)["localhost:7000 connected"].sent_bytes == 12
    assert eventually(lambda: world.seen("counted")) == [{"bytes": 10}]
    assert run(client, f"{GET} localhost/hello")["stdout"] == "hello from the world\n"


def test_a_test_suite_reaches_the_hosts_postgresql_and_no_other_port(
    start, world, workspace, tmp_path
):
    programs = postgres.programs() or lacking("PostgreSQL")
    data = tmp_path / "data"
    made = world.run(
        programs / "initdb", "--no-sync", "--no-locale", "-A", "trust", "-U", "t", data
    )
    assert made.returncode == 0, made.stderr
    (workspace / "test_database.py").write_text("""
import socket, unittest, psycopg
class Database(unittest.TestCase):
    def test_query(self):
        with psycopg.connect("postgresql://t@localhost:5432/postgres") as db:
            self.assertEqual(db.execute("SELECT 6 * 7").fetchone(), (42,))
    def test_no_other_port(self):
        self.assertRaises(ConnectionRefusedError, socket.create_connection, ("127.0.0.1", 8080))
""")
    argv = [*world.enter, programs / "postgres", "-D", data, "-p", "5432", "-k", ""]
    with subprocess.Popen(argv, stderr=subprocess.DEVNULL) as server:
        try:
            eventually(lambda: world.run(programs / "pg_isready", "-h127.0.0.1").returncode == 0)
            client = start("listed", allowed_hosts=["localhost:5432"])
            fields = run(client, f"{sys.executable} -m unittest test_database")
        finally:
            server.send_signal(signal.SIGQUIT)
    assert "Ran 2 tests" in fields["stderr"] and world.reached() == set()
    assert list(destinations(fields)) == ["localhost:5432 connected"]


def test_a_port_is_forwarded_only_while_a_command_listens_and_a_taken_one_is_named(start, world):
    first, second = (start("false", forward_ports=[8002]) for _ in range(2))
    served = serve(first, 8002, "::1")
    assert eventually(lambda: on_host(world, 8002)) == "# Sample\nhello\n"
    assert world.run(*GET.split(), "192.0.2.10:8002").returncode == 7, "on the loopback alone"
    waiting = until_printed(second, serve(second, 8002), "Port 8002 of `forward_ports` is taken")
    first.tool("cancel", plan_id=served["plan_id"])
    until_printed(second, eventually(lambda: on_host(world, 8002) and waiting), "README.md")
    second.tool("cancel", plan_id=waiting["plan_id"])
    assert "Port 8002" in second.fields("run", plan_id=waiting["plan_id"])["reasons"][0]
    assert world.run(*GET.split(), "localhost:8002").returncode == 7


def test_vite_serves_a_command_and_a_browser_and_an_edit_reloads_it(start, world, workspace):
    from playwright.sync_api import expect, sync_playwright

    chromium = shutil.which("chromium") or lacking("chromium on PATH")
    VITE.is_dir() or lacking(f"`npm install` in {VITE.parent}")
    shutil.copytree(VITE, workspace / "node_modules", symlinks=True)
    (workspace / "index.html").write_text('<h1></h1><script type="module" src="/a.js"></script>')
    (workspace / "a.js").write_text("document.querySelector('h1').textContent = 'before'\n")
    client = start("false", forward_ports=[5173])
    until_printed(client, client.fields("run", command="npx vite", background=True), "5173")
    assert "/@vite/client" in run(client, f"{GET} localhost:5173")["stdout"]
    eventually(lambda: on_host(world, 5173))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=world.wrap(chromium), args=WITHOUT_NETWORK
        )
        page = browser.new_page()
        with page.expect_console_message(lambda said: "connected" in said.text, timeout=60_000):
            page.goto("http://localhost:5173/")
        expect(page.locator("h1")).to_have_text("before", timeout=60_000)
        run(client, "sed -i s/before/after/ a.js")
        expect(page.locator("h1")).to_have_text("after", timeout=60_000)


def test_a_holder_that_was_killed_is_replaced(start, world):
    client = start("false", forward_ports=[8003])
    serve(client, 8003)
    doomed = holders(client)
    for pid in doomed:
        tree.send(pid, signal.SIGKILL)
    eventually(lambda: not set(doomed) & {each.pid for each in tree.living()})
    assert doomed and eventually(lambda: on_host(world, 8003))


def test_a_killed_server_leaves_no_process_port_or_namespace_but_its_record(start, world):
    client = start("listed", allowed_hosts=["listed.test"], forward_ports=[8004])
    namespace = run(client, python("import os; print(os.readlink('/proc/self/ns/net'))"))["stdout"]
    command = f"{GET} listed.test/hello; {sys.executable} -u -m http.server -b 127.0.0.1 8004"
    fields = until_printed(client, client.fields("run", command=command, wait_seconds=0), "Serving")
    eventually(lambda: on_host(world, 8004))
    pids = set(descendants(client))
    assert in_namespace(namespace.strip())
    client.process.kill()
    eventually(lambda: not pids & {each.pid for each in tree.living()})
    assert in_namespace(namespace.strip()) == []
    assert world.run(*GET.split(), "localhost:8004").returncode == 7
    term_mcp("run", "pwd")
    shown = term_mcp("show", fields["plan_id"]).stdout
    assert "Allowed a connection to listed.test:80" in shown and "Lost" in shown


@pytest.mark.parametrize("network", ["false", "listed"])
def test_without_nsenter_only_what_needs_the_loopback_is_refused(
    start, tmp_path, monkeypatch, workspace, network
):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "nsenter").symlink_to(shutil.which("false"))
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    client = start(network, LOG_LEVEL="ERROR")
    reasons = client.fields("run", command="touch made").get("reasons", [""])
    assert ("cannot share a private loopback" in reasons[0]) == (network == "listed")
    assert (workspace / "made").exists() == (network == "false")
