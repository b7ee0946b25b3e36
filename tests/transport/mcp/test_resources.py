import json
import os
from base64 import b64decode

from tests.transport.mcp.harness import stories
from tests.transport.mcp.wire_types import MODERN
from transport.mcp.listing import MAX_FILES


def listed(client, between_pages=lambda: None):
    pages = [client.result("resources/list")]
    while "nextCursor" in pages[-1]:
        between_pages()
        pages.append(client.result("resources/list", cursor=pages[-1]["nextCursor"]))
    return [resource["uri"] for page in pages for resource in page["resources"]]


def read(client, uri):
    (content,) = client.result("resources/read", uri=uri)["contents"]
    assert content["uri"] == uri
    return content


def test_pages_list_each_file_once_even_while_files_go(connect, workspace, era):
    names = [f"src/file-{number:03}" for number in range(600)]
    for name in names:
        (workspace / name).touch()
    client = connect(era)
    uris = listed(client, lambda: (workspace / "README.md").unlink(missing_ok=True))
    assert uris == [f"workspace:///{name}" for name in ("README.md", "src/app.py", *names)]
    assert client.ask("resources/list", cursor="nonsense")["error"]["code"] == -32602


def test_the_list_leaves_out_secrets_links_and_dependencies_and_has_an_end(connect, workspace):
    for name in (".env", "id_rsa", "node_modules/a/index.js", "env/pyvenv.cfg", ".hidden/a"):
        (workspace / name).parent.mkdir(parents=True, exist_ok=True)
        (workspace / name).touch()
    (workspace / "out").symlink_to(workspace.parent)
    client = connect()
    assert listed(client) == ["workspace:///README.md", "workspace:///src/app.py"]
    for number in range(MAX_FILES):
        (workspace / "src" / str(number)).touch()
    assert len(listed(client)) == MAX_FILES


def test_every_listed_name_can_be_read_and_the_read_is_on_record(connect, workspace):
    for name in ("-", "-n", "a b;$(x)'*.txt", "café#?%41", "~", "new\nline"):
        (workspace / name).write_text(name)
    client = connect()
    resources = client.result("resources/list")["resources"]
    assert len(resources) == 8
    for resource in resources:
        path = workspace / resource["name"].replace("\\n", "\n")
        assert read(client, resource["uri"])["text"] == path.read_text()
    origins = [told.private(told.plan.intent).origin.resource for told in stories()]
    assert origins == [resource["uri"] for resource in resources]


def test_a_binary_file_is_a_blob_and_an_empty_one_is_empty_text(connect, workspace):
    (workspace / "image").write_bytes(bytes(range(256)))
    (workspace / "empty").touch()
    client = connect()
    assert b64decode(read(client, "workspace:///image")["blob"]) == bytes(range(256))
    assert read(client, "workspace:///empty")["text"] == ""


def test_a_read_has_the_policy_and_the_redaction_of_cat(connect, workspace, era):
    secret = "a-token-that-must-not-leave-0123456789"
    (workspace.parent / "outside").write_text("private")
    os.symlink(workspace.parent / "outside", workspace / "link")
    (workspace / ".env").write_text("A=private")
    (workspace / "notes").write_text(f"is {secret}\n")
    (workspace / "large").write_text("private " * 200)
    client = connect(era, AUTH_TOKEN=secret, MAX_OUTPUT_BYTES=1000)
    assert "REDACTED" in read(client, "workspace:///notes")["text"]
    for path in ("../outside", "%2E%2E/outside", f"{workspace.parent}/outside", "link", ".env"):
        error = client.ask("resources/read", uri=f"workspace:///{path}")["error"]
        assert (error["code"], "not read" in error["message"]) == (-32602, True)
    error = client.ask("resources/read", uri="workspace:///large")["error"]
    assert "too large" in error["message"]
    for uri in ("workspace:///missing", "workspace:///src", "ledger:///receipts/x", "file:///x"):
        error = client.ask("resources/read", uri=uri)["error"]
        assert (error["code"], error["data"]) == (-32602 if era == MODERN else -32002, {"uri": uri})


def test_a_receipt_is_a_resource(connect):
    client = connect()
    receipt_id = client.fields("run", command="pwd")["receipt_id"]
    content = read(client, f"ledger:///receipts/{receipt_id}")
    assert json.loads(content["text"]) == client.fields("receipt", plan_id=receipt_id)
