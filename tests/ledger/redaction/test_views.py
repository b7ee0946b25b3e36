"""Secrets with escapes and control characters inside, and lines that have not ended yet."""

import random
import re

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
