"""Checkpoints: the size and root of the tree as a C2SP signed note, under Ed25519.

    term-mcp/<32 hex digits>
    <size>
    <base64 root>

    — term-mcp/<32 hex digits> <base64 of the 4-byte key id and the signature>

The signature covers the text above the empty line. A verifier key reads
`<origin>+<hex key id>+<base64 of 0x01 and the public key>`.
"""

import re
from base64 import b64decode, b64encode
from hashlib import sha256

from msgspec import Struct
from nacl.exceptions import CryptoError
from nacl.signing import SigningKey, VerifyKey

from ledger.errors import Problem

# C2SP asks for room for 16 signatures, and the largest post-quantum one takes 50 kB.
MAX_NOTE_BYTES = 2 << 20
_ED25519 = b"\1"
# A note is UTF-8, with no control character but the newline.
_FORBIDDEN = re.compile(r"[\x00-\x09\x0b-\x1f\ud800-\udfff]")
_KEY = re.compile(r"([^\s+]+)\+([0-9a-f]{8})\+([A-Za-z0-9+/]{44})")
_TEXT = re.compile(r"([^\n]+)\n(0|[1-9][0-9]{0,17})\n([A-Za-z0-9+/]{43}=)\n(?:[^\n]+\n)*")
_SIGNATURE = re.compile(r"— ([^\s+]+) ([A-Za-z0-9+/]+={0,2})")


class BadCheckpoint(Problem):
    """Its message completes "The checkpoint ..."."""

    code = "bad_checkpoint"


class Checkpoint(Struct, frozen=True):
    origin: str
    size: int
    root: bytes

    def text(self) -> str:
        return f"{self.origin}\n{self.size}\n{to_base64(self.root)}\n"


class VerifierKey(Struct, frozen=True):
    origin: str
    public: bytes

    @classmethod
    def parse(cls, text: str) -> "VerifierKey":
        """Raises ValueError unless `text` is an Ed25519 verifier key."""
        if match := _KEY.fullmatch(text):
            key = cls(match[1], b64decode(match[3])[1:])
            if str(key) == text:
                return key
        raise ValueError("not a verifier key")

    def id(self) -> bytes:
        return sha256(self.origin.encode() + b"\n" + _ED25519 + self.public).digest()[:4]

    def __str__(self) -> str:
        return f"{self.origin}+{self.id().hex()}+{to_base64(_ED25519 + self.public)}"

    def open(self, note: str) -> Checkpoint:
        """The checkpoint in `note`, if this key signed it. Other keys' signatures are ignored."""
        checkpoint, text, signatures = parse_note(note)
        named = self.origin, self.id()
        ours = {blob[4:] for name, blob in signatures if (name, blob[:4]) == named}
        if not ours or checkpoint.origin != self.origin:
            raise BadCheckpoint("was signed by another key")
        try:
            for signature in ours:
                VerifyKey(self.public).verify(text.encode(), signature)
        except CryptoError as error:
            raise BadCheckpoint("does not match its signature") from error
        return checkpoint


class Signer:
    def __init__(self, origin: str, seed: bytes) -> None:
        self._private = SigningKey(seed)
        self.key = VerifierKey(origin, bytes(self._private.verify_key))

    def sign(self, size: int, root: bytes) -> str:
        text = Checkpoint(self.key.origin, size, root).text()
        signature = to_base64(self.key.id() + self._private.sign(text.encode()).signature)
        return f"{text}\n— {self.key.origin} {signature}\n"


def parse_note(note: str) -> tuple[Checkpoint, str, list[tuple[str, bytes]]]:
    """What a note claims, its signed text, and its signatures by name. Nothing is verified."""
    if len(note) > MAX_NOTE_BYTES or _FORBIDDEN.search(note):
        raise BadCheckpoint("is not a signed checkpoint")
    text, _, lines = note.rpartition("\n\n")
    fields = _TEXT.fullmatch(text + "\n")
    signatures = [_SIGNATURE.fullmatch(line) for line in lines.split("\n")[:-1]]
    if not (fields and signatures and all(signatures) and lines.endswith("\n")):
        raise BadCheckpoint("is not a signed checkpoint")
    try:
        checkpoint = Checkpoint(fields[1], int(fields[2]), from_base64(fields[3]))
        return checkpoint, fields[0], [(s[1], from_base64(s[2])) for s in signatures if s]
    except ValueError as error:
        raise BadCheckpoint("holds malformed base64") from error


def to_base64(data: bytes) -> str:
    return b64encode(data).decode()


def from_base64(text: str) -> bytes:
    """Raises ValueError unless `text` is the one way to write its bytes.

    Spare bits in the last character would let a text change without changing what it says.
    """
    data = b64decode(text)
    if to_base64(data) != text:
        raise ValueError("malformed base64")
    return data
