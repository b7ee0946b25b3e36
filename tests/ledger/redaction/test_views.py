"""Secrets with escapes and control characters inside, and lines that have not ended yet."""

import base64
import random
import re
import subprocess

import pytest

from ledger.text import without_terminal_escapes
from tests.ledger.redaction.test_redaction import (
    BODY,
    GITHUB,
    KEY_LINES,
    MARK,
    OPAQUE,
    OWN,
    TOKENS,
    redactor_in,
    streamed,
)

ESCAPES = ["\x1b[01;31m", "\x1b[m\x1b[K", "\x1b[38;5;9m", "\x1b[?25l", "\x1b(B", "\x1b]0;a b\x07"]
ESCAPES += ["\x1b]8;;file:///a\x1b\\", "\r", "\u200b", "\\033[0m", "^[[1m", "\x07"]
# Each has a reader that sees the secret whole, but not when it is mixed with the others.
BACKWARDS = ["\x08", "X\x08", " \x08", "\x1b7", "X\x1b[D", "\x1b"]
PHRASE = "correct h0rse battery"
TEMPLATES = [
    *(("use {} now", token) for token in (*TOKENS, OWN, PHRASE)),
    ("password = {}", OPAQUE),
    ('passphrase = "{}"', "two other w0rds"),
    ("postgres://app:{}@db/x", OPAQUE),
    ("Authorization: Bearer {}", OPAQUE),
]


@pytest.fixture(scope="module")
def redactor(tmp_path_factory):
    return redactor_in(tmp_path_factory.mktemp("empty"), OWN, PHRASE)


def sprinkled(text, generator, choices):
    pieces = list(text)
    for _ in range(generator.randint(1, 6)):
        pieces[generator.randrange(len(text) - 1)] += generator.choice(choices)
    return "".join(pieces)


def shows_part_of(secret, text, size=5):
    """Whether a few characters in a row survive, once the escapes between them are dropped."""
    for escape in (*ESCAPES, *sorted(BACKWARDS, key=len, reverse=True)):
        text = text.replace(escape, "")
    return any(secret[start : start + size] in text for start in range(len(secret) - size + 1))


def test_no_escape_inside_a_secret_hides_it_from_redaction(redactor):
    generator = random.Random(14)
    for _ in range(600):
        template, secret = generator.choice(TEMPLATES)
        choices = [*ESCAPES, generator.choice(BACKWARDS[:4])]
        text = sprinkled(template.format(secret), generator, choices) + "\n"
        whole = redactor.text(text)
        assert not shows_part_of(secret, whole), repr(text)
        assert streamed(redactor, text.encode(), generator.randint(1, 9)).decode() == whole


@pytest.mark.parametrize("patterns", [["[0-9]"], ["m"], [r"\["], ["[a-f;]"], ["[135]", "[0K]"]])
def test_nor_does_colour_inside_an_escape(redactor, patterns):
    generator = random.Random(18)
    secrets = [GITHUB, OWN] * 40
    data = "".join(f"use {sprinkled(each, generator, ESCAPES)} now\n" for each in secrets).encode()
    for pattern in patterns:
        grep = ["grep", "--text", "--color=always", "-e", pattern, "-e", "$"]
        data = subprocess.check_output(grep, input=data)
    lines = redactor.text(data.decode()).split("\n")[:-1]
    assert len(lines) == len(secrets)
    for line in lines:
        while line != (line := re.sub(r"\x1b\[[0-9;]*[mK]", "", line)):
            pass
        assert MARK in line and not shows_part_of(f"{GITHUB}\0{OWN}", line), repr(line)


def test_a_secret_drawn_by_a_coloured_progress_bar_goes(redactor):
    text = f"\x1b[32m{'?' * 4}{GITHUB[4:]}\x1b[m\r1%\r\x1b[1m{GITHUB[:4]}\r\n"
    assert redactor.text(f"one\rtwo\n{text}") == f"one\rtwo\n\x1b[32m????{MARK}\r\n"


def test_hashes_certificates_and_images_stay(redactor):
    generator = random.Random(19)
    lines = [base64.encodebytes(generator.randbytes(3000)).decode()]
    for _ in range(200):
        digest = generator.randbytes(64)
        lines += (f"    --hash=sha256:{digest[:32].hex()}", digest[:32].hex().upper())
        for kind, size in (("sha256-", 32), ("sha384-", 48), ("sha512-", 64), ("h1:", 32)):
            encoded = base64.b64encode(digest[:size]).decode()
            lines += (f"  integrity {kind}{encoded}", f'  "integrity": "{kind}{encoded}",')
    body = "\n".join(BODY)
    text = "\n".join([*lines, f"-----BEGIN CERTIFICATE-----\n{body}\n-----END CERTIFICATE-----\n"])
    for each in (text, text.replace("\n", "\x1b[m\n")):
        assert redactor.text(each) == each


def test_nor_inside_a_key(redactor):
    generator = random.Random(15)
    for _ in range(100):
        choices = [*ESCAPES, generator.choice(BACKWARDS[:4])]
        text = "".join(sprinkled(line, generator, choices) + "\n" for line in KEY_LINES)
        assert not shows_part_of("\0".join(BODY), redactor.text(text)), repr(text)


def test_nor_inside_a_command(redactor):
    generator = random.Random(16)
    for _ in range(300):
        secret = generator.choice([*TOKENS, OWN])
        choices = [*ESCAPES, generator.choice(BACKWARDS[:2])]
        command = f"echo '{sprinkled(secret, generator, choices)}'; ls"
        redacted = redactor.command(command)
        assert not shows_part_of(secret, redacted) and redacted.endswith("'; ls"), repr(command)


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"{c}\b{c}" for c in GITHUB),
        "".join(f"_\b{c}" for c in GITHUB),
        f"????{GITHUB[4:]}\r{GITHUB[:4]}",
        f"{GITHUB[:9]}???\b\b\b{GITHUB[9:]}",
        f"{GITHUB[:9]}?\x1b[D{GITHUB[9:]}",
        f"{GITHUB[:9]}\x1b{GITHUB[9:]}",
        f"\x1b]8;;https://example.com/{GITHUB}\x07link",
    ],
    ids=["bold", "underline", "overwritten", "retyped", "moved", "stray", "hyperlink"],
)
def test_what_a_terminal_would_put_together_goes(redactor, text):
    redacted = redactor.text(text)
    assert MARK in redacted and not re.search("a1B|1B2", re.sub(".\b", "", redacted))


def test_colour_and_records_around_a_secret_stay(redactor):
    for template in ("\x1b[35ma\x1b[m:\x1b[31m{}\x1b[m b\r\n", "A={}\0PATH=/usr/bin\0"):
        assert redactor.text(template.format(GITHUB)) == template.format(MARK)


@pytest.mark.parametrize("gap", ["\x1b[;r", "\x1b;", "\x1b]; reboot \x07", "\x1b[>a", ";\x08"])
def test_an_escape_cannot_hide_code_from_an_approver(redactor, gap):
    code = "x" if "reboot" in gap else "eboot"
    assert "eboot" in redactor.command(f"echo {GITHUB}{gap}{code}")


@pytest.mark.parametrize(
    "prompt",
    [">>> ", "(Pdb) ", "Password: ", "Your name:", "Proceed (y/n)?", "\x1b[1mGo on? [y/N]\x1b[m"],
)
def test_an_unfinished_prompt_shows(redactor, prompt):
    stream = redactor.stream()
    assert stream.feed(prompt.encode()) == b""
    assert stream.unfinished() == stream.finish() == prompt.encode()


@pytest.mark.parametrize(("template", "secret"), [*TEMPLATES, ("{}", "\n".join(KEY_LINES))])
def test_an_unfinished_line_never_shows_the_start_of_a_secret(redactor, template, secret):
    text = sprinkled(template.format(secret), random.Random(17), ESCAPES).encode() + b"\n"
    final, stream, passed = redactor.text(text.decode()).encode(), redactor.stream(), b""
    for position in range(len(text)):
        passed += stream.feed(text[position : position + 1])
        assert final.startswith(passed + stream.unfinished())


def test_a_progress_bar_is_live(redactor):
    stream = redactor.stream()
    frames = [f"\r\x1b[K{n}% of 12 MB, 3 tokens/s" for n in range(5)]
    live = b"".join(stream.feed(frame.encode()) for frame in frames).decode()
    assert without_terminal_escapes(live).endswith("\r3% of 12 MB, 3 tokens/s\r")
