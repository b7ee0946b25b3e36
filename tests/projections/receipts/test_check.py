import hmac
import io
import json

import pytest

from projections.receipts.check import check_receipts

KEY = b"another tool's key"
FIELDS = {
    "schema_version": "1.0",
    "id": "6f1c0d52-8a37-4b0e-9d51-0c2b7e4a91d3",
    "plan_id": "0B7D5E1A-44C2-4F68-A3B9-5D8E2F6C7A10",
    "session_id": "c3a9e8f4-1d26-4c75-8b0a-9e7f3d2c5b68",
    "command": "cat café 🙂",
    "command_sha256": "5a" * 32,
    "cwd": "/srv/project",
    "mode": "inspect",
    "risk": "low",
    "approved": True,
    "policy": {
        "allowed": True,
        "risk": "low",
        "requires_approval": False,
        "reasons": [],
        "argv": ["cat"],
    },
    "status": "succeeded",
    "started_at": "2027-01-31T09:30:00Z",
    "finished_at": "2027-01-31T10:30:00.123456+01:00",
    "duration_ms": 123,
    "exit_code": 0,
    "signal": None,
    "stdout": '{\n"a": 1\n}\n',
    "stderr": "",
    "output_truncated": False,
}


def signed(**changes):
    fields = FIELDS | changes
    text = json.dumps(fields, sort_keys=True, separators=(",", ":"))
    return fields | {"signature": hmac.digest(KEY, text.encode(), "sha256").hex()}


def errors(text, key=KEY):
    data = text if isinstance(text, bytes) else text.encode()
    return [(checked.line, checked.error) for checked in check_receipts(io.BytesIO(data), key)]


@pytest.mark.parametrize("indent", [None, 0, 2, "\t"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_receipts_as_people_save_them(indent, newline):
    one, two = signed(), signed(sharing_redacted=False)
    first = json.dumps(one, indent=indent, ensure_ascii=False)
    text = f"\ufeff{first}\n\n{json.dumps(two, indent=indent, sort_keys=True)}"
    assert errors(text.replace("\n", newline)) == [(1, None), (first.count("\n") + 3, None)]


def test_each_character_is_signed_as_the_json_module_writes_it():
    for point in (*range(0x101), 0x2028, 0xFFFF, 0x10FFFF):
        assert errors(json.dumps(signed(command=f"cat {chr(point)}"))) == [(1, None)]


def test_every_field_is_under_the_signature():
    changes = {"command": "ls", "stdout": "", "exit_code": 1, "sharing_redacted": False}
    for name, value in changes.items():
        text = json.dumps(signed() | {name: value})
        assert errors(text) == [(1, "does not match its signature")]
        assert errors(text, key=None) == [(1, None)]
    assert errors(json.dumps(signed()), b"wrong") == [(1, "does not match its signature")]


@pytest.mark.parametrize(
    "change",
    [
        {"schema_version": "2.0"},
        {"id": "1"},
        {"command_sha256": "5a" * 32 + "\n"},
        {"started_at": "2027-02-30T09:30:00Z"},
        {"finished_at": "2027-01-31 09:30"},
        {"duration_ms": -1},
        {"exit_code": True},
        {"signal": 0},
        {"status": "blocked"},
        {"policy": {}},
        {"extra": 1},
    ],
    ids=str,
)
def test_a_wrong_field_is_named(change):
    ((_, error),) = errors(json.dumps(signed(**change)))
    assert "does not fit" in error and next(iter(change)) in error


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"command":"rm -r .",' + json.dumps(signed())[1:], "twice"),
        (json.dumps(signed()) + " x", "trailing"),
        (json.dumps([signed(), signed()], indent=2), "JSON list"),
        (json.dumps(signed(), indent=2).encode("utf-16"), "UTF-8"),
        (json.dumps(signed(), ensure_ascii=False).encode("latin-1", "replace"), "UTF-8"),
        ('{"policy":' * 100_000, "does not fit"),
        ('{"format":"term-mcp-bundle/1"}', "term-mcp verify"),
    ],
    ids=range(7),
)
def test_what_is_no_receipt_gets_its_cause(text, cause):
    ((line, error),) = errors(text)
    assert line == 1 and cause in error


def test_a_torn_line_does_not_hide_the_next():
    good = json.dumps(signed())
    for length in range(1, len(good)):
        found = errors(f"{good}\n{good[:length]}\n{good}\n")
        assert [(line, error is None) for line, error in found] == [
            (1, True),
            (2, False),
            (3, True),
        ]
