from tests.cli.test_history import log, ok, run
from tests.ledger.workspace.harness import write
from tests.projections.mirror.test_commands import fleet


def test_manifests_reach_the_mirror_and_can_be_erased_but_contents_do_not(mirror, workspace):
    run("touch first")
    write(workspace, "private-name.txt", text="private content")
    run("touch second")
    ok("undo", "--yes")

    def bodies():
        ok("ledger", "push", mirror.url(), "--with-private")
        assert "1 verified, 0 failed" in fleet(mirror, "verify")
        return str(mirror.sql("SELECT * FROM term_mcp.bodies"))

    assert "private-name" in (pushed := bodies()) and "private content" not in pushed
    assert "touch second" in fleet(mirror, "replay", "--path", "second")
    ok("ledger", "erase", log("--path", "private-name.txt")[0]["id"], "--yes")
    assert "private-name" not in bodies()
