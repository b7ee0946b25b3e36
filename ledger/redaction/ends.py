"""Finds what is left of a known value after a tool has shortened it or cut its line.

A value is recognised by one fixed piece at each end, and the rest of the word then goes unread.
Were it compared with the value, what stayed would tell a command, letter by letter, whether it had
guessed right.
"""

import re
from collections.abc import Collection, Iterator

# With fewer, the end of a value in hex would turn up by chance among the hashes of a lock file.
MIN_RANDOM_CHARACTERS = 10
# How much of a string pytest and reprlib keep before their three dots.
_REPR_HEAD_LENGTHS = (11, 12)

_GAP = rb"(?:\.\.\.|\xe2\x80\xa6|\[\d+ chars\])"
# One part of a name such as `mySecretJWTKey2024`. Each takes all it can, so none is tried twice.
_WORD = (
    r"(?:[A-Z][a-z]|[a-z]{3})[a-z]*(?![a-z])|(?<![a-z])[A-Z]{3,}(?![A-Za-z])|\d+(?!\d)"
    r"|(?:[a-z]{2}|[A-Z]{2,5})(?=[A-Z][a-z]{2})"
)
# What other text may share with a secret.
_ORDINARY = "|".join(
    (
        # The fixed start of a JWT, a PyPI token, a private key and a password's hash.
        r"^(?:eyJ[\w-]*|pypi-AgE.{12}|(?:MII|b3Bl).{,61}|LS0t.*|\$\w+\$.*\$)",
        # Words and numbers that stand alone, then long words wherever they stand.
        rf"(?<![^\W_])(?:[A-Za-z]{{2}}(?=[_-])|(?:{_WORD})+(?![^\W_]))",
        r"[a-z]{8,}|[A-Z][a-z]{3,}(?:[A-Z][a-z]{2,})+",
        r"""[-_.,:;/="'{}]""",
    )
)
_RANDOM_UUID = r"(?!0{8})\w{8}-\w{4}-4\w{3}-\w{4}-\w{12}"


def looks_random(text: str) -> bool:
    return len(_random_part(text).replace(" ", "")) >= MIN_RANDOM_CHARACTERS


def ends_of(values: Collection[str]) -> dict[str, str]:
    """The pieces that give a value away, each with the longest value that it belongs to."""
    # Padding tells nothing, and in ASCII no piece can split a character.
    unpadded = (value.rstrip("=") for value in values if value.isascii())
    ends = {end: value for value in sorted(unpadded, key=len) for end in _ends(value)}
    return {end: value for end, value in ends.items() if end not in values}


def remnant(text: bytes, start: int, end: int, value: bytes) -> tuple[int, int] | None:
    """The place of all that may be left of `value`, one of whose ends is `text[start:end]`."""
    punctuation = re.escape(bytes(sorted(set(re.sub(rb"\w", b"", value)))))
    run = rb"[\w+/%s-]+" % punctuation
    word = re.compile(rb"%s(?:%s%s)*" % (run, _GAP, run))
    if value.endswith(text[start:end]):
        *_, match = word.finditer(text, max(0, end - len(value)), end)
        return match.span()
    head = word.match(text, start, start + len(value))
    # Dots with nothing after them follow a public prefix in many a manual.
    return head.span() if head and head.end() >= end else None


def _ends(value: str) -> Iterator[str]:
    places = [place for place, kept in enumerate(_random_part(value)) if kept != " "]
    head = value
    if len(places) > MIN_RANDOM_CHARACTERS:
        head = value[: places[MIN_RANDOM_CHARACTERS - 1] + 1]
        yield from (head, value[places[-MIN_RANDOM_CHARACTERS] :])
    # With the dots any head will do, except a word: that may be a branch in `git diff a...b`.
    for length in _REPR_HEAD_LENGTHS:
        if length < len(head) and not re.fullmatch("[A-Za-z][a-z]+", value[:length]):
            yield f"{value[:length]}..."


def _random_part(value: str) -> str:
    """`value` with spaces in place of all that is ordinary."""
    if re.fullmatch(_RANDOM_UUID, value):
        # Its short groups often look like numbers or words.
        return value.replace("-", " ")
    return re.sub(_ORDINARY, lambda match: " " * len(match[0]), value)
