"""Known values that a tool has shortened."""

import base64
import os
import random
import reprlib
import string
import sys
from unittest.util import _common_shorten_repr

import pytest

from ledger.redaction.stream import OVERLAP_BYTES, WINDOW_BYTES
from tests.ledger.redaction.test_redaction import MARK, OPAQUE, TOKENS, redactor_in, streamed
from tests.transport.mcp.harness import Stdio, text_of

HEX = "4f9a1c7e2b8d" + "3f6a0e5c9b1d7a3e8f2c"
STRIPE = "sk" + "_test_" + "51H" + string.ascii_lowercase[:22]
OPENAI = "sk" + "-proj-" + base64.urlsafe_b64encode(random.Random(3).randbytes(117)).decode()
DJANGO = "django-insecure-" + "k3j$9x!2m@q0z_(^&a8v" + "7w=p5+e1)r6t-y4u*i0o%s2d#f9g3h"
PADDED = base64.b64encode(random.Random(4).randbytes(32)).decode()
UUID = "48213abc-7391-" + "4882-bfa3-7c1e9d03a5f2"
LONG = base64.b64encode(random.Random(5).randbytes(600)).decode()


def knowing(folder, *values):
    (folder / ".env").write_text("".join(f"S{n}_SECRET='{v}'\n" for n, v in enumerate(values)))
    return redactor_in(folder)


def pieces_shown(value, text):
    secret = value.removeprefix("django-insecure-").removeprefix("sk-proj-")
    return [secret[n : n + 6] for n in range(len(secret) - 5) if secret[n : n + 6] in text]


def test_what_pytest_shortens_reaches_neither_the_reply_nor_the_ledger(
    workspace, home, monkeypatch
):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    values = [HEX, STRIPE, OPENAI, DJANGO, PADDED]
    knowing(workspace, *values)
    tests = (f"def test_{n}(): assert env()['S{n}_SECRET'] == 'test'\n" for n in range(len(values)))
    (workspace / "test_a.py").write_text(
        "from dotenv import dotenv_values as env\n" + "".join(tests)
    )
    client = Stdio(APPROVAL_MODE="trusted")
    try:
        result = client.tool("run", command="pytest -q test_a.py")
    finally:
        client.close()
    reply = text_of(result)
    assert reply.count(f"E   AssertionError: assert '{MARK}") == len(values), reply
    assert reply.count(f"- AssertionError: assert '{MARK}") == len(values), reply
    stored = "".join(path.read_bytes().decode("latin-1") for path in home.glob("ledger.db*"))
    assert MARK in stored
    for value in values:
        assert not pieces_shown(value, reply)
        assert value[-12:] not in stored and f"{value[:12]}..." not in stored


@pytest.mark.parametrize(
    "value", [HEX, OPENAI, DJANGO, PADDED, UUID, LONG], ids=lambda value: value[:4]
)
@pytest.mark.parametrize(
    "shorten",
    [
        reprlib.repr,
        lambda v: _common_shorten_repr(f"{'x ' * 40}{v}", "x " * 40)[0],
        lambda v: _common_shorten_repr(f"{'x' * 80} {v}", f"{'x' * 80} {v[:-12]}")[0],
        lambda v: f"expected '{v[:31]}…' to be 'test'",
        lambda v: f"0  {v[:30]}...  1",
        lambda v: f"FAILED a.py::test - assert '{v[:12]}...{v[-13:-3]}...",
        lambda v: f"{v[:30]}done",
        lambda v: f"{v[:-1]}\n{v[1:]}\n",
        lambda v: v[-18:],
        lambda v: f"\x1b[31m{v[:5]}\x1b[0m{v[5:30]}",
    ],
)
def test_a_shortened_value_goes_however_it_arrives(tmp_path, value, shorten):
    redactor = knowing(tmp_path, value)
    text = shorten(value)
    redacted = redactor.text(text)
    assert MARK in redacted and not pieces_shown(value, redacted)
    for size in (1, 7):
        assert streamed(redactor, text.encode(), size) == redacted.encode()


def test_the_environment_counts_and_commands_and_surroundings_stay(tmp_path, monkeypatch):
    monkeypatch.setenv("APP_SECRET", HEX)
    redactor = redactor_in(tmp_path)
    text = f"a={HEX[:10]}... b={HEX[-10:]}, /x/{HEX}/y {HEX[:9]}"
    assert redactor.text(text) == f"a={MARK}... b={MARK}, /x/{MARK}/y {HEX[:9]}"
    assert redactor.command(f"echo {HEX[:20]} {HEX[-20:]}") == f"echo {HEX[:20]} {HEX[-20:]}"


@pytest.mark.parametrize("edge", [WINDOW_BYTES - OVERLAP_BYTES, WINDOW_BYTES])
def test_an_end_near_a_window_edge_of_a_long_line(tmp_path, edge):
    redactor = knowing(tmp_path, HEX)
    for offset in range(edge - 55, edge + 3):
        line = " " * offset + "{} {}" + " " * WINDOW_BYTES
        assert redactor.text(line.format(HEX[:25], HEX[-25:])) == line.format(MARK, MARK)


def test_a_right_guess_at_the_next_character_looks_like_a_wrong_one(tmp_path):
    redactor = knowing(tmp_path, HEX)
    for template in (HEX[:15] + "{}", "{}" + HEX[-15:], HEX[:12] + "...{}"):
        assert {redactor.text(template.format(guess)) for guess in string.hexdigits} == {MARK}


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (f"postgres://user:{OPAQUE}@db.example.com/app", "postgres://user db.example.com/app"),
        (f"https://hooks.example.com/{OPAQUE}", "https://hooks.example.com/docs"),
        (DJANGO, "key.startswith('django-insecure-')"),
        (f"development_{HEX}", "development_mode; git diff development...main"),
        ("changeme-in-production-2024", "changeme-in-production in-production-2024"),
        ("MySuperSecretPassword123!", "MySuperSecretPassword SecretPassword123!"),
        ("mySuperSecretJWTKey2024", "mySuperSecretJWT SuperSecretJWTKey2024"),
        ("thisIsASecretKeyForLocalTests", "thisIsASecretKey SecretKeyForLocalTests"),
        ("s3bucketsecretfore2etesting", "s3bucketsecret fore2etesting"),
        ("correct horse battery staple", "correct horse battery, horse battery staple"),
        ("0123456789abcdef" * 2, "digits = '0123456789abcdef'"),
        ("00000000-0000-0000-0000-000000000001", "00000000-0000-0000-0000-000000000002"),
        (STRIPE, string.ascii_lowercase),
        (TOKENS[8], "Keys start with sk-ant-api03- or `sk-ant-api03...`."),
        (TOKENS[-1], TOKENS[-1].split(".")[0]),
        ("$argon2id$v=19$m=65536,t=3,p=4$c2FsdA$" + OPAQUE, "$argon2id$v=19$m=65536,t=3,p=4$"),
    ],
)
def test_an_end_that_is_ordinary_text_stays(tmp_path, value, text):
    redactor = knowing(tmp_path, value)
    assert redactor.text(value) == MARK
    assert redactor.text(text) == text
