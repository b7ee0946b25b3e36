import pytest

from ledger.format.checkpoint import (
    MAX_NOTE_BYTES,
    BadCheckpoint,
    Checkpoint,
    Signer,
    VerifierKey,
    parse_note,
    to_base64,
)

ORIGIN = "term-mcp/" + "ab" * 16
SIGNER = Signer(ORIGIN, bytes(range(32)))
ROOT = bytes(range(32, 64))
NOTE = SIGNER.sign(1234, ROOT)


def signature_line(signer):
    return signer.sign(1234, ROOT).split("\n\n")[1]


def test_a_note_opens_to_what_was_signed():
    assert NOTE.startswith(f"{ORIGIN}\n1234\nICEiIyQlJicoKSorLC0uLzAxMjM0NTY3ODk6Ozw9Pj8=\n\n— ")
    assert VerifierKey.parse(str(SIGNER.key)).open(NOTE) == Checkpoint(ORIGIN, 1234, ROOT)


def test_no_character_of_a_note_can_change_or_go():
    for at, character in enumerate(NOTE):
        for other in ("", *(chr(ord(character) ^ 1 << bit) for bit in range(7))):
            with pytest.raises(BadCheckpoint):
                SIGNER.key.open(NOTE[:at] + other + NOTE[at + 1 :])


@pytest.mark.parametrize("size", [0, 63, 65])
def test_a_signature_of_the_wrong_length_does_not_match(size):
    line = f"— {ORIGIN} {to_base64(SIGNER.key.id() + bytes(size))}\n"
    with pytest.raises(BadCheckpoint, match="does not match"):
        SIGNER.key.open(NOTE + line)


def test_the_signatures_of_witnesses_are_ignored():
    witnesses = "".join(signature_line(Signer(f"witness{n}", bytes([n]) * 32)) for n in range(20))
    assert SIGNER.key.open(NOTE + witnesses).size == 1234
    with pytest.raises(BadCheckpoint, match="another key"):
        SIGNER.key.open(NOTE.replace(signature_line(SIGNER), witnesses))


def cosignature(name, size):
    return f"— {name} {to_base64(bytes(size))}\n"


@pytest.mark.parametrize("size", [5_000, 49_856])
def test_sixteen_post_quantum_signatures_fit(size):
    witnesses = "".join(cosignature(f"witness{n}", 4 + size) for n in range(16))
    assert SIGNER.key.open(NOTE + witnesses).size == 1234


def test_a_note_over_the_limit_is_refused_not_cut():
    name = "w" * (MAX_NOTE_BYTES - len(NOTE) - len(cosignature("", 68)))
    assert SIGNER.key.open(NOTE + cosignature(name, 68)).size == 1234
    with pytest.raises(BadCheckpoint):
        SIGNER.key.open(NOTE + cosignature(name, 68) + "anything")


@pytest.mark.parametrize("character", ["\0", "\a", "\t", "\r", "\x1b", "\udcff"], ids=ascii)
def test_a_control_character_is_refused_in_any_line(character):
    with_extension = NOTE.replace("\n\n", f"\nextra{character}\n\n")
    for note in (NOTE + cosignature(f"wit{character}ness", 68), with_extension):
        with pytest.raises(BadCheckpoint, match="not a signed checkpoint"):
            parse_note(note)


def test_another_key_of_the_same_name_is_refused():
    with pytest.raises(BadCheckpoint, match="another key"):
        SIGNER.key.open(Signer(ORIGIN, bytes(32)).sign(1234, ROOT))


def test_a_bad_signature_of_our_key_spoils_a_good_one():
    with pytest.raises(BadCheckpoint, match="does not match"):
        SIGNER.key.open(NOTE + SIGNER.sign(1, ROOT).split("\n\n")[1])


@pytest.mark.parametrize("note", ["", "\n\n", NOTE + "\n", NOTE + "x" * MAX_NOTE_BYTES], ids=len)
def test_what_is_not_a_note_is_refused(note):
    with pytest.raises(BadCheckpoint, match="not a signed checkpoint"):
        SIGNER.key.open(note)


def test_a_key_may_hold_a_plus_but_no_typing_error():
    keys = [Signer(ORIGIN, bytes([n]) * 32).key for n in range(10)]
    key = next(key for key in keys if str(key).count("+") > 2)
    text = str(key)
    assert VerifierKey.parse(text) == key
    for at, character in enumerate(text):
        with pytest.raises(ValueError, match="not a verifier key"):
            VerifierKey.parse(text[:at] + ("1" if character == "0" else "0") + text[at + 1 :])
