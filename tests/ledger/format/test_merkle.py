from base64 import b64encode

import pytest

from ledger.format import merkle
from ledger.format.merkle import TILE_SIZE


def leaves_of(size):
    return [str(number).encode() for number in range(size)]


def by_definition(leaves):
    """RFC 6962, section 2.1."""
    if len(leaves) == 1:
        return merkle.leaf_hash(leaves[0])
    split = max(1 << power for power in range(20) if 1 << power < len(leaves))
    return merkle.node_hash(by_definition(leaves[:split]), by_definition(leaves[split:]))


def subtrees_of(leaves):
    return lambda level, position: by_definition(leaves[position << level : position + 1 << level])


def test_a_known_root():
    root = merkle.root_of(leaves_of(3))
    assert b64encode(root) == b"cl1SMNto9VdHDcNfHYhlgTrNfrsHrRUndBQd7LrnEyc="


@pytest.mark.parametrize("size", [*range(1, 10), 255, 256, 257, 512, 768, 1025, 1800])
def test_every_way_to_a_root_agrees_with_the_definition(size):
    leaves = leaves_of(size)
    frontier, whole = merkle.Frontier(), size - size % TILE_SIZE
    for start in range(0, whole, TILE_SIZE):
        tile = merkle.root_of(leaves[start : start + TILE_SIZE])
        for level, position, node in frontier.add_tile(tile):
            assert node == subtrees_of(leaves)(level, position)
    root = by_definition(leaves)
    assert frontier.root(leaves[whole:]) == merkle.root_of(leaves) == root
    assert merkle.range_root(0, size, subtrees_of(leaves)) == root


@pytest.mark.parametrize("size", range(1, 20))
def test_a_proof_holds_for_its_own_leaf_and_place_alone(size):
    leaves = leaves_of(size)
    root = by_definition(leaves)
    for index, leaf in enumerate(leaves):
        proof = merkle.inclusion_proof(index, size, subtrees_of(leaves))
        places = [
            at for at in range(-1, size + 2) if merkle.is_included(leaf, at, size, proof, root)
        ]
        assert places == [index]
        assert not merkle.is_included(b"another", index, size, proof, root)
        wrong = [[*proof, root]]
        for at in range(len(proof)):
            wrong += [proof[:at] + proof[at + 1 :], [*proof[:at], bytes(32), *proof[at + 1 :]]]
        assert not any(merkle.is_included(leaf, index, size, hashes, root) for hashes in wrong)


def test_an_inner_node_cannot_pass_for_a_leaf():
    leaves = leaves_of(2)
    inner = b"".join(map(merkle.leaf_hash, leaves))
    assert not merkle.is_included(inner, 0, 1, [], merkle.root_of(leaves))
