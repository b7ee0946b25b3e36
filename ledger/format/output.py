"""What a run leaves behind: its two streams and the files it changed."""

from blake3 import blake3
from msgspec import Struct


class StreamDigest(Struct, frozen=True, omit_defaults=True):
    """Stored in the outcome's private body, to vouch for bytes kept outside the chain."""

    blake3: str
    size: int
    omitted_bytes: int = 0
    # Where, in the stored bytes, the omitted ones stood.
    cut_at: int = 0
    # How many secrets were replaced by the marker.
    redacted: int = 0


class Captured(Struct, frozen=True):
    """One stream, redacted. The stored bytes are `head + tail`."""

    head: bytes = b""
    omitted_bytes: int = 0
    tail: bytes = b""
    redacted: int = 0

    @classmethod
    def from_stored(cls, data: bytes, digest: StreamDigest | None) -> "Captured":
        if digest is None:
            return cls(data)
        cut_at = digest.cut_at if digest.omitted_bytes else len(data)
        return cls(data[:cut_at], digest.omitted_bytes, data[cut_at:], digest.redacted)

    @property
    def total_bytes(self) -> int:
        return len(self.head) + self.omitted_bytes + len(self.tail)

    def since(self, offset: int) -> "Captured":
        """What was printed from that byte on."""
        past_head = max(0, offset - len(self.head))
        omitted_bytes = max(0, self.omitted_bytes - past_head)
        tail = self.tail[max(0, past_head - self.omitted_bytes) :]
        if omitted_bytes:
            return Captured(self.head[offset:], omitted_bytes, tail, self.redacted)
        return Captured(self.head[offset:] + tail, redacted=self.redacted)

    def stored(self) -> bytes:
        return self.head + self.tail

    def digest(self) -> StreamDigest | None:
        """None for a stream with nothing in it."""
        data = self.stored()
        if not data:
            return None
        cut_at = len(self.head) if self.omitted_bytes else 0
        hashed = blake3(data).hexdigest()
        return StreamDigest(hashed, len(data), self.omitted_bytes, cut_at, self.redacted)

    def text(self) -> str:
        gap = omission_marker(self.omitted_bytes) if self.omitted_bytes else ""
        return self.head.decode(errors="replace") + gap + self.tail.decode(errors="replace")


class Output(Struct, frozen=True):
    stdout: Captured = Captured()
    stderr: Captured = Captured()

    def since(self, offsets: tuple[int, int]) -> "Output":
        return Output(self.stdout.since(offsets[0]), self.stderr.since(offsets[1]))


class FolderChanges(Struct, frozen=True):
    path: str
    created: int
    modified: int
    deleted: int


class Changes(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Paths are relative to the workspace. `folders` sums up the files that are not listed."""

    created: tuple[str, ...] = ()
    modified: tuple[str, ...] = ()
    deleted: tuple[str, ...] = ()
    folders: tuple[FolderChanges, ...] = ()
    # Created, modified and deleted in all, listed or not.
    counts: tuple[int, int, int] = (0, 0, 0)
    # False when part of the workspace could not be examined.
    complete: bool = True
    # Another run wrote to this workspace meanwhile, so some of these changes may be its own.
    overlapped: bool = False
    # Files, and with a closing slash rebuilt folders, whose earlier contents no undo can restore.
    not_saved: tuple[str, ...] = ()


def matches_digest(data: object, digest: StreamDigest | None) -> bool:
    if digest is None:
        return data == b""
    return isinstance(data, bytes) and blake3(data).hexdigest() == digest.blake3


def omission_marker(omitted_bytes: int) -> str:
    return f"\n[... {omitted_bytes} bytes omitted ...]\n"
