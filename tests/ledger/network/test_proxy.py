"""ALLOW_NETWORK=listed, with real clients and servers in a world of the tests' own."""

import json
import shutil
import signal
import sys
import tarfile
import zipfile

import pytest

from ledger.network.private_network import MAX_CONNECTIONS
from ledger.network.traffic import MAX_DESTINATIONS
from tests.ledger.network.outcomes import destinations, python, run, until_printed
from tests.ledger.sandbox.harness import lacking
from tests.support import eventually, git, term_mcp
from tests.transport.mcp.harness import event_names

CURL = "curl -sS --max-time 60 --cacert ca.crt"
LISTED = ["listed.test", "*.listed.test", "listed.test:7000"]
TUNNEL = """
import os, socket, sys
def ask(text):
    sock = socket.create_connection(("127.0.0.1", int(os.environ["HTTPS_PROXY"].split(":")[2])))
    sock.sendall(text.encode("latin-1"))
    return sock
def tunnel(target):
    sock = ask(f"CONNECT {target} HTTP/1.1\\r\\n\\r\\n")
    return sock, sock.recv(39).split()[1].decode()
def rest(sock):
    return b"".join(iter(lambda: sock.recv(1 << 20), b""))
"""


@pytest.fixture
def client(start):
    return start("listed", allowed_hosts=LISTED)


def test_curl_and_git_work_over_tls(client, world, workspace):
    git(world.site, "clone", "--quiet", "--bare", workspace, "sample.git")
    git(world.site / "sample.git", "update-server-info")
    fields = run(client, f"{CURL} https://listed.test/hello http://files.listed.test/hello")
    assert fields["stdout"] == "hello from the world\n" * 2 and "reasons" not in fields
    assert set(destinations(fields)) == {
        "listed.test:443 connected",
        "files.listed.test:80 connected",
    }
    run(client, "GIT_SSL_CAINFO=$PWD/ca.crt git clone -q https://listed.test/sample.git copy")
    assert (workspace / "copy" / "README.md").read_text() == "# Sample\nhello\n"


def test_pip_installs_over_tls(client, world, workspace):
    wheel = world.site / "simple" / "sample" / "sample-1-py3-none-any.whl"
    wheel.parent.mkdir(parents=True)
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("sample.py", "installed = True\n")
        archive.writestr(
            "sample-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: sample\nVersion: 1\n"
        )
        archive.writestr("sample-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("sample-1.dist-info/RECORD", "")
    options = (
        "--disable-pip-version-check --retries 0 --cert ca.crt -i https://listed.test/simple -t lib"
    )
    fields = run(client, f"{sys.executable} -m pip install {options} sample")
    assert (workspace / "lib" / "sample.py").exists()
    assert set(destinations(fields)) == {"listed.test:443 connected"}


def test_npm_installs_over_tls(client, world, workspace, tmp_path):
    shutil.which("npm") or lacking("npm")
    package = {"name": "left", "version": "1.0.0"}
    (tmp_path / "package.json").write_text(json.dumps(package))
    with tarfile.open(world.site / "left.tgz", "w:gz") as archive:
        archive.add(tmp_path / "package.json", "package/package.json")
    version = {**package, "dist": {"tarball": "https://files.listed.test/left.tgz"}}
    document = {"name": "left", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
    (world.site / "left").write_text(json.dumps(document))
    (workspace / "package.json").write_text("{}")
    options = "--no-audit --no-update-notifier --cafile ca.crt --registry https://listed.test"
    fields = run(client, f"npm install {options} left")
    assert (workspace / "node_modules" / "left" / "package.json").exists()
    assert set(destinations(fields)) == {
        "listed.test:443 connected",
        "files.listed.test:443 connected",
    }


@pytest.mark.parametrize("network", ["false", "listed"])
def test_nothing_leaves_but_through_the_proxy(start, world, network):
    attempts = python("""
import socket
udp = socket.socket(type=socket.SOCK_DGRAM)
for attempt in (
    *(lambda at=at: socket.create_connection((at, 80), 5)
      for at in ("192.0.2.10", "192.0.2.11", "169.254.7.7", "127.0.0.1")),
    lambda: udp.sendto(b"leak", ("192.0.2.53", 53)),
    lambda: socket.getaddrinfo("leak.other.test", 80),
):
    try:
        attempt()
        print("through")
    except OSError:
        print("stopped")
""")
    assert run(start(network, allowed_hosts=LISTED), attempts)["stdout"] == "stopped\n" * 6
    assert (world.reached(), world.seen("udp")) == (set(), [])
    # Outside the sandbox each of them arrives, so the check above could have failed.
    assert world.run("sh", "-c", attempts).stdout == "through\n" * 5 + "stopped\n"
    eventually(lambda: len(world.reached()) == 4 and len(world.seen("udp")) > 1)


def test_the_proxy_refuses_all_that_is_not_listed_and_says_why(client, world):
    refused = {
        "https://other.test/": "other.test:443 not_listed",
        "http://leak.unknown.test/": "leak.unknown.test:80 not_listed",
        "http://listed.test:8080/": "listed.test:8080 not_listed",
        "http://192.0.2.10/": "192.0.2.10:80 not_listed",
        "http://169.254.7.7/": "169.254.7.7:80 local_address",
        "http://loopback.listed.test/": "loopback.listed.test:80 local_address",
        "https://link.listed.test/": "link.listed.test:443 local_address",
    }
    fields = client.fields("run", command=f"{CURL} {' '.join(refused)}")
    assert set(destinations(fields)) == set(refused.values())
    assert (world.reached(), world.seen("udp")) == (set(), [])
    unlisted, local = fields["reasons"]
    assert "other.test:443" in unlisted and "`allowed_hosts`" in unlisted
    assert "loopback.listed.test:80" in local and "link-local" in local

    fields = run(client, f"{CURL} -L 'http://listed.test/redirect?http://other.test/hello'")
    assert "term-mcp: The connection to other.test:80 was refused" in fields["stdout"]
    assert "other.test:80" in fields["reasons"][0] and world.reached() == {"192.0.2.10:80"}

    fields = run(client, f"{CURL} --noproxy '*' http://listed.test/hello", "failed")
    assert "HTTPS_PROXY" in fields["reasons"][0]
    fields = run(client, f"{CURL} https://gone.listed.test/", "failed")
    assert "gone.listed.test:443 was allowed, but failed" in fields["reasons"][0]


def test_a_refusal_is_explained_while_the_run_goes_on(client):
    command = f"{CURL} https://other.test; sleep 100"
    fields = until_printed(client, client.fields("run", command=command, wait_seconds=0), "403")
    assert fields["status"] == "running" and "other.test:443 was refused" in fields["reasons"][0]


def test_a_flood_of_names_neither_grows_the_outcome_nor_hides_a_host(client, world):
    script = f"""
for n in range({MAX_DESTINATIONS + 50}):
    tunnel(f"{{n}}a.unlisted.test:443")
print(tunnel("listed.test:443")[1])
for n in range({MAX_DESTINATIONS}):
    tunnel(f"{{n}}a.listed.test:443")
print(tunnel("files.listed.test:443")[1])
"""
    fields = run(client, python(TUNNEL + script))
    found = destinations(fields)
    assert fields["stdout"] == "200\n502\n" and "listed.test:443 connected" in found
    assert (len(found), found["*:0 not_listed"].connections) == (2 * MAX_DESTINATIONS + 3, 50)
    assert f"{MAX_DESTINATIONS} hosts at most" in fields["reasons"][1]


def test_bytes_are_counted_exactly_and_a_half_close_is_passed_on(client):
    script = """
for _ in range(2):
    sock, _ = tunnel("listed.test:7000")
    sock.sendall(b"3\\n")
    print(len(sock.makefile("rb").read(3 << 20)))
    sock.sendall(bytes(1_000_000))
    sock.shutdown(socket.SHUT_WR)
    print(rest(sock).decode())
"""
    fields = run(client, python(TUNNEL + script))
    assert fields["stdout"].split() == [str(3 << 20), "1000000"] * 2
    to = destinations(fields)["listed.test:7000 connected"]
    assert (to.connections, to.sent_bytes, to.received_bytes) == (2, 2_000_004, 2 * (7 + (3 << 20)))


def test_plain_requests_keep_their_bodies_and_name_the_host_that_was_checked(client, world):
    post = f"yes | head -c 300000 | {CURL} --data-binary @- -H 'Host: other.test'"
    for extra in ("", "-H 'Transfer-Encoding: chunked'", "-H 'Expect: 100-continue'"):
        assert run(client, f"{post} {extra} http://listed.test/")["stdout"] == "got 300000 bytes"
    for request in world.seen("request"):
        assert (request["line"], request["headers"]["Host"]) == ("POST / HTTP/1.1", "listed.test")
        assert "Proxy-Connection" not in request["headers"]


def test_a_faulty_request_gets_an_answer_and_goes_nowhere(client, world):
    post = "POST http://listed.test/ HTTP/1.1\r\n"
    faulty = [
        "GET /hello HTTP/1.1\r\n\r\n",
        "CONNECT listed.test HTTP/1.1\r\n\r\n",
        "CONNECT 3221225994:80 HTTP/1.1\r\n\r\n",
        "GET https://listed.test/ HTTP/1.1\r\n\r\n",
        "\x16\x03\x01\xff\n\n",
        f"{post}Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n",
        f"{post}Content-Length: -1\r\n\r\n",
        f"{post}A: b\r\n c\r\n\r\n",
    ]
    script = f"for text in [*{faulty!r}, 'a' * 65536]: print(rest(ask(text)).split()[1].decode())"
    assert run(client, python(TUNNEL + script))["stdout"].split() == ["400"] * (len(faulty) + 1)
    assert world.reached() == set()


def test_connections_past_the_limit_are_refused_and_the_proxy_recovers(client):
    script = f"""
idle = [ask("") for _ in range({MAX_CONNECTIONS})]
print(tunnel("listed.test:7000")[1])
"""
    fields = run(client, python(TUNNEL + script))
    assert fields["stdout"] == "503\n" and "at once" in fields["reasons"][0]
    run(client, f"{CURL} -f http://listed.test/hello")


def test_each_connection_goes_to_the_run_that_made_it(start):
    client = start("listed", allowed_hosts=[*LISTED, "other.test", "localhost:8080"])
    get = "curl -sSf -o /dev/null"
    loop = f"until [ -e stop ]; do {get} listed.test/hello && echo round; done"
    first = until_printed(client, client.fields("run", command=loop, wait_seconds=0), "round")
    second = run(
        client, f"for n in 1 2 3 4 5; do {get} other.test/hello localhost:8080/hello; done"
    )
    run(client, "touch stop")
    first = client.fields("run", plan_id=first["plan_id"])
    counts = [
        {name: to.connections for name, to in destinations(f).items()} for f in (first, second)
    ]
    assert counts == [
        {"listed.test:80 connected": first["stdout"].count("round")},
        {"other.test:80 connected": 5, "localhost:8080 connected": 5},
    ]
    assert not any(to.uncertain for f in (first, second) for to in destinations(f).values())


def test_a_connection_that_closed_before_it_was_seen_is_uncertain_for_each_run(start, workspace):
    client = start("listed", allowed_hosts=["localhost:7000"])
    wait = "echo ready; until [ -e {} ]; do sleep 0.05; done"
    send = python("import socket; socket.create_connection(('127.0.0.1', 7000)).send(b'0')")
    (workspace / "send").write_text(f"{wait.format('go')}; {send}; touch sent")
    lines = [f"{first}{wait.format('stop')}" for first in ("sh send; ", "sh /dev/null; ")]
    runs = [client.fields("run", command=line, wait_seconds=0) for line in lines]
    plans = [until_printed(client, fields, "ready")["plan_id"] for fields in runs]
    client.process.send_signal(signal.SIGSTOP)
    try:
        (workspace / "go").touch()
        eventually((workspace / "sent").exists)
    finally:
        client.process.send_signal(signal.SIGCONT)
    eventually(lambda: all("ConnectionAllowed" in event_names(plan_id) for plan_id in plans))
    (workspace / "stop").touch()
    for plan_id in plans:
        (to,) = destinations(client.fields("run", plan_id=plan_id)).values()
        assert (to.host, to.connections, to.uncertain) == ("localhost", 1, True)


def test_a_jvm_uses_the_proxy_and_keeps_the_users_own_options(start, world, workspace):
    if not shutil.which("mvn"):
        lacking("mvn")
    place = "<groupId>a</groupId><artifactId>b</artifactId><version>1</version>"
    (workspace / "pom.xml").write_text(
        f"<project><modelVersion>4.0.0</modelVersion><parent>{place}</parent>"
        "<artifactId>c</artifactId><repositories><repository><id>central</id>"
        "<url>https://listed.test</url></repository></repositories></project>"
    )
    quick = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
    passed = {"pass_variables": ["JAVA_TOOL_OPTIONS"], "JAVA_TOOL_OPTIONS": quick}
    client = start("listed", allowed_hosts=LISTED, **passed)
    # It gets as far as the certificate, which it does not trust.
    fields = run(client, "mvn -B -Dmaven.repo.local=repository validate", "failed")
    assert list(destinations(fields)) == ["listed.test:443 connected"] and quick in fields["stderr"]


def test_it_goes_through_the_users_proxy_and_keeps_the_credentials_to_itself(start, world):
    theirs = "http://ann:pass%40word@127.0.0.1:3128"
    proxies = {"HTTPS_PROXY": theirs, "ALL_PROXY": theirs, "NO_PROXY": ".listed.test"}
    client = start("listed", allowed_hosts=["far.test", "listed.test"], **proxies)
    fields = run(client, f"{CURL} https://far.test/hello https://listed.test/hello && env")
    assert fields["stdout"].startswith("hello from the world\n" * 2)
    assert ":3128" not in fields["stdout"]
    (tunnel,) = world.seen("proxied")
    assert tunnel["head"].startswith("CONNECT far.test:443 ")
    assert "Proxy-Authorization: Basic YW5uOnBhc3NAd29yZA==" in tunnel["head"]

    two = "GET http://far.test/a HTTP/1.1\r\n\r\nGET http://other.test/b HTTP/1.1\r\n\r\n"
    assert "proxied" in run(client, python(f"{TUNNEL}print(rest(ask({two!r})))"))["stdout"]
    assert world.seen("proxied")[1]["head"].startswith("GET http://far.test/a ")
    assert eventually(lambda: world.seen("proxied_rest")) == [{"rest": ""}]


def test_project_code_that_the_policy_gave_no_network_cannot_use_the_proxy(
    configure, world, tmp_path
):
    configure("listed", allowed_hosts=LISTED)
    with open(tmp_path / "policy.toml", "a") as policy:
        policy.write(f'[[rule]]\naction = "allow"\nprogram = "{sys.executable}"\n')
    script = python(TUNNEL + "print(tunnel('listed.test:443')[1])")
    result = term_mcp("run", script, APPROVAL_MODE="inspect")
    assert result.stdout == "403\n" and "gave this command no network" in result.stderr
    assert world.reached() == set()


@pytest.mark.parametrize(
    ("network", "keys", "variables", "named"),
    [
        ("listed", {}, {"SANDBOX": "off"}, "ALLOW_NETWORK=listed needs the full sandbox"),
        ("ask", {}, {"SANDBOX": "landlock"}, "ALLOW_NETWORK=ask needs the full sandbox"),
        ("false", {"forward_ports": [5173]}, {"SANDBOX": "off"}, "`forward_ports` needs the full"),
        ("listed", {"allowed_hosts": ["a.test", "b/c"]}, {}, "'b/c' in `allowed_hosts` (line 2)"),
        ("listed", {}, {"HTTPS_PROXY": "socks5://a:hidden@127.0.0.1:1"}, "HTTPS_PROXY in the"),
        ("some", {}, {}, "Use false, listed, ask or true"),
    ],
)
def test_what_cannot_be_enforced_stops_start_up(configure, network, keys, variables, named):
    configure(network, **keys)
    result = term_mcp("run", "pwd", **variables)
    assert (result.returncode, result.stdout) == (2, "")
    assert named in result.stderr and "hidden" not in result.stderr
