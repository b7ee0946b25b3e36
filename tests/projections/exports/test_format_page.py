"""docs/format.md against the code, and a verifier that follows it against real bundles."""

import ast
import hmac
import json
import re
import sqlite3
import uuid
from contextlib import closing
from pathlib import Path
from typing import get_args, get_type_hints

import msgspec
import pytest

from ledger.format import events, vocabulary
from ledger.format.codec import TYPES
from ledger.plan.lifecycle import STEPS
from ledger.plan.streams import FOLLOWS
from ledger.store.home import Home
from ledger.store.reader import reading
from ledger.store.schema import add_piece_tables, create_tables
from ledger.workspace.store import saved_files
from projections.exports.spreadsheet import PRIVATE_COLUMNS, PUBLIC_COLUMNS
from projections.receipts.receipt import Receipt, ReceiptPolicy
from tests import golden
from tests.ledger.samples import WORKSPACE
from tests.projections.exports import stranger
from tests.projections.exports.samples import checked, exported, key_of, make_ledger, parsed
from tests.support import ROOT


def table(*titles, page="format.md"):
    """The rows of the first table that begins with these columns, by their first cell."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    start = text.index(f"| {' | '.join(titles)} |")
    rows = [line[1:-1].split("|") for line in text[start:].split("\n\n")[0].splitlines()[2:]]
    return {row[0].strip(" `"): [cell.strip() for cell in row[1:]] for row in rows}


def names(cell):
    return re.findall("`([^`]+)`", cell)


def fields(kind, inherited):
    own = [field for field in msgspec.structs.fields(kind) if field.name not in inherited]
    return [field.name + ("" if field.required else "?") for field in own]


def body_of(kind):
    return get_args(kind.__orig_bases__[0])[0]


def structs_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, msgspec.Struct):
        yield annotation
        inner = [field.type for field in msgspec.structs.fields(annotation)]
    else:
        inner = get_args(annotation)
    for part in inner:
        yield from structs_in(part)


def test_every_event_type_and_public_field_is_listed():
    envelope = events.Public.__struct_fields__
    listed = {tag: (names(row[0]), row[1]) for tag, row in table("Type", "Public fields").items()}
    assert listed == {
        tag: (fields(kind, envelope), body_of(kind).__name__) for tag, kind in TYPES.items()
    }
    assert {name.strip("?") for name in table("Field", "Is")} == {"type", *envelope}


def test_every_private_field_is_listed():
    bodies = {body for kind in TYPES.values() for body in structs_in(body_of(kind))}
    listed = {name: names(row[0]) for name, row in table("Body", "Fields").items()}
    assert listed == {body.__name__: fields(body, {"salt"}) for body in bodies}


def test_the_closed_sets_of_words_are_listed():
    listed = table("Field", "Values")
    for field, words in {
        "mode": vocabulary.Mode,
        "verdict": vocabulary.Verdict,
        "kind": vocabulary.Kind,
        "risk": vocabulary.Risk,
        "sandbox": vocabulary.SandboxLevel,
        "backend": vocabulary.SandboxBackend,
        "channel": vocabulary.Channel,
        "status": events.RunStatus,
        "action": get_type_hints(events.ApprovalUnanswered)["action"],
    }.items():
        assert names(listed[field][0]) == list(get_args(words))
        assert field == "channel" or stranger.WORDS[field].split() == list(get_args(words))


def test_the_features_and_annotations_are_listed():
    assert set(names(table("Field", "Values")["requires"][0])) == events.FEATURES
    annotations = {tag for tag, kind in TYPES.items() if kind.is_annotation}
    assert (events.FEATURES, annotations) == (stranger.FEATURES, stranger.ANNOTATIONS)


def test_the_order_of_other_streams_is_listed():
    def tag(kind):
        return kind.__struct_config__.tag if kind else "start"

    rows = table("Type", "Directly follows").items()
    listed = {name: set(names(row[0])) for cell, row in rows for name in names(f"`{cell}`")}
    assert listed == {
        tag(kind): set(map(tag, before)) for kind, before in FOLLOWS.items() if before
    }


def test_the_lifecycle_is_the_codes_and_the_strangers():
    listed = {tag: set(names(row[0])) for tag, row in table("Event", "Follows").items()}
    assert listed == {kind.__struct_config__.tag: step[0] for kind, step in STEPS.items()}
    assert listed == {tag: set(step[0].split()) for tag, step in stranger.STEPS.items()}


def test_every_table_and_column_is_listed():
    with closing(sqlite3.connect(":memory:")) as db:
        create_tables(db)
        add_piece_tables(db)
        query = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view')"
        tables = db.execute(query).fetchall()
        actual = {n: [row[1] for row in db.execute(f"PRAGMA table_info({n})")] for (n,) in tables}
    assert {name: names(row[0]) for name, row in table("Table", "Columns").items()} == actual


def test_the_tables_of_saved_contents_are_as_listed(home):
    with saved_files(Home(home)) as store:
        for name, (columns, _) in table("Table of `files.db`", "Columns").items():
            actual = store.db.execute(f"PRAGMA table_info({name})")
            assert names(columns) == [row[1].decode() for row in actual]


def test_the_ids_of_grants_follow_from_their_terms(home):
    def grant_id(*terms):
        text = json.dumps(terms, separators=(",", ":"), ensure_ascii=False).encode()
        digest = hmac.digest((home / "receipt.key").read_bytes()[:64], b"grant\n" + text, "sha256")
        digits = list(digest[:16].hex())
        digits[12], digits[16] = "4", "89ab"[digest[8] & 3]
        return str(uuid.UUID("".join(digits)))

    golden.write_ledger(home)
    with reading(home) as reader:
        publics = [event.public for event in reader.events(0, reader.size())]
    place, stage = WORKSPACE, ("/usr/bin/npm", ("npm", "test"), ())
    assert {public.stream for public in publics if isinstance(public, events.GrantEvent)} == {
        grant_id(
            ("confirm", "full", False),
            ("npm test", "", place, place, False),
            (20_000, 1 << 20),
            [stage],
        ),
        *(
            grant_id(
                ("prefix", place, words, kind),
                ("confirm", "full", False, None, []),
                (False, False),
            )
            for words, kind in (
                (["make"], "project"),
                (["ninja"], "project"),
                (["cat", ">"], "write"),
            )
        ),
        grant_id("connection", place, "example.org:443"),
    }


def test_every_field_of_a_receipt_and_column_of_the_csv_is_listed():
    listed = {name for cell in table("Field", "Value") for name in names(f"`{cell}`")}
    policy = {f"policy.{name}" for name in ReceiptPolicy.__struct_fields__}
    assert listed == set(Receipt.__struct_fields__) - {"policy", "signature"} | policy
    columns = [tuple(names(row[0])) for row in table("Columns", page="exports.md").values()]
    assert columns == [PUBLIC_COLUMNS, PRIVATE_COLUMNS]


def test_the_stranger_imports_nothing_of_ours():
    nodes = list(ast.walk(ast.parse(Path(stranger.__file__).read_bytes())))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [name.name for node in nodes if isinstance(node, ast.Import) for name in node.names]
    assert modules and not [name for name in modules if (ROOT / name.split(".")[0]).is_dir()]


@pytest.mark.parametrize("share_safe", [False, True])
def test_the_stranger_accepts_every_event_type(home, share_safe):
    golden.write_ledger(home)
    whole = exported(home, "bundle", share_safe)
    assert [tag for tag in TYPES if tag.encode() not in whole] == []
    assert stranger.verify(whole, str(key_of(home)))[0] and checked(whole, home).ok


@pytest.mark.parametrize("share_safe", [False, True])
def test_the_stranger_recomputes_every_receipt(home, share_safe):
    plans, key = vars(make_ledger(home)), str(key_of(home))
    whole = exported(home, "bundle", share_safe)
    is_complete, receipts = stranger.verify(whole, key)
    by_id = {receipt["id"]: [receipt] for receipt in receipts}
    assert is_complete and len(receipts) == len(plans) - 1
    assert by_id == {r["id"]: [r] for r in parsed(exported(home, "receipts", share_safe))}
    for plan_id in plans.values():
        selection = exported(home, "bundle", share_safe, plan=plan_id)
        assert stranger.verify(selection, key) == (False, by_id.get(plan_id, []))
