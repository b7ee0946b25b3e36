"""Where runs connected, as the commands that read the ledger show it."""

import csv
import json

import pytest

from ledger.store.writer import Writer
from tests.ledger import samples
from tests.support import term_mcp

LINE = "files.example.org:443  [connected]  2 connections with 114,000 bytes sent and 900 received"


@pytest.fixture
def plans(home, workspace):
    def work(t):
        samples.add_run(t, writer.id, "ls")
        return samples.add_connected_run(t, writer.id).plan.id

    with Writer(home) as writer:
        return writer.transact(work)


def stdout(*arguments):
    result = term_mcp(*arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_show_replay_and_exports_list_each_destination(plans):
    for shown in (
        stdout("show", plans),
        stdout("ledger", "replay"),
        stdout("export", "--format", "html"),
    ):
        assert LINE in shown and "refused.example.net:80  [refused, not listed]" in shown
    assert json.loads(stdout("show", plans, "--json"))["destinations"][0]["sent_bytes"] == 114_000
    _, row = csv.DictReader(stdout("export", "--format", "csv").splitlines())
    assert (row["connections"], row["sent_bytes"]) == ("3", "114000")
    assert row["destinations"].startswith(LINE)


@pytest.mark.parametrize("form", ["receipts", "bundle", "csv", "html"])
def test_nothing_share_safe_names_a_host(plans, form):
    assert "refused.example" in stdout("export", "--format", form)
    assert ".example." not in stdout("export", "--format", form, "--share-safe")


def test_the_filter_by_host(plans):
    def found(host):
        lines = stdout("ledger", "replay", "--json", "--host", host).splitlines()
        return [json.loads(line)["plan_id"] for line in lines]

    assert [found(host) for host in ("*.Example.org", "refused.example.net:80")] == [[plans]] * 2
    assert [found(host) for host in ("example.org", "files.example.org:80")] == [[]] * 2
    assert len(stdout("export", "--host", "files.example.org").splitlines()) == 1
    faulty = term_mcp("ledger", "replay", "--host", "https://example.org/a")
    assert faulty.returncode == 2 and "no scheme" in faulty.stderr
