"""Ids are random UUIDs, so that their first few digits are enough to tell them apart."""

import os


def new_id() -> str:
    return id_from(os.urandom(16))


def id_from(random: bytes) -> str:
    """A version 4 UUID from 16 bytes. The `uuid` module costs 10 ms to import."""
    h = random.hex()
    return f"{h[:8]}-{h[8:12]}-4{h[13:16]}-{'89ab'[random[8] & 3]}{h[17:20]}-{h[20:32]}"
