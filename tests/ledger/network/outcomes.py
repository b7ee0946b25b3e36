"""What the network tests ask of a reply and of the ledger."""

import shlex
import sys

from tests.transport.mcp.harness import story


def python(script):
    return f"{sys.executable} -I -c {shlex.quote(script)}"


def run(client, command, status="succeeded", **arguments):
    fields = client.fields("run", command=command, **arguments)
    assert fields["status"] == status, fields
    return fields


def destinations(fields):
    """By `host:port result`."""
    told = story(fields["plan_id"])
    listed = told.private(told.plan.end).destinations
    return {f"{each.host}:{each.port} {each.result}": each for each in listed}


def until_printed(client, fields, text):
    """Follows a run until its output has `text`."""
    while text not in fields.get("stdout", "") + fields.get("stderr", ""):
        assert fields["status"] == "running", fields
        fields = client.fields("run", plan_id=fields["plan_id"], wait_seconds=0.1)
    return fields
