"""The RFC 6962 Merkle tree whose leaves are the 32-byte event hashes."""

from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256

# The lowest level whose nodes are stored. Below it, a proof rehashes at most one tile of leaves.
TILE_LEVEL = 8
TILE_SIZE = 1 << TILE_LEVEL

# (level, position) -> the root of the 2**level leaves from position * 2**level on.
Subtrees = Callable[[int, int], bytes]
Node = tuple[int, int, bytes]


def leaf_hash(data: bytes) -> bytes:
    return sha256(b"\0" + data).digest()


def node_hash(left: bytes, right: bytes) -> bytes:
    return sha256(b"\1" + left + right).digest()


def root_of(leaves: Iterable[bytes]) -> bytes:
    """The root over at least one leaf, held in memory."""
    row = [sha256(b"\0" + leaf).digest() for leaf in leaves]
    while len(row) > 1:
        pairs = iter(row)
        odd = row[-1:] if len(row) % 2 else []
        row = [sha256(b"\1" + a + b).digest() for a, b in zip(pairs, pairs, strict=False)] + odd
    return row[0]


def complete_subtrees(start: int, end: int) -> list[tuple[int, int]]:
    """The (level, position) of the perfect subtrees that make up a subtree, largest first."""
    found = []
    while start < end:
        level = (end - start).bit_length() - 1
        found.append((level, start >> level))
        start += 1 << level
    return found


def join(hashes: Sequence[bytes]) -> bytes:
    """The root over subtrees of falling size."""
    root = hashes[-1]
    for left in reversed(hashes[:-1]):
        root = node_hash(left, root)
    return root


def range_root(start: int, end: int, subtrees: Subtrees) -> bytes:
    return join([subtrees(*place) for place in complete_subtrees(start, end)])


class Frontier:
    """Builds a tree tile by tile, holding only its right edge."""

    def __init__(self, tiles: int = 0, edge: Iterable[bytes] = ()) -> None:
        self.tiles = tiles
        self._edge = list(edge)

    def add_tile(self, root: bytes) -> list[Node]:
        """Add the root of the next TILE_SIZE leaves. Returns the nodes that this completes."""
        level, position = TILE_LEVEL, self.tiles
        nodes = [(level, position, root)]
        while position % 2:
            root = node_hash(self._edge.pop(), root)
            level, position = level + 1, position // 2
            nodes.append((level, position, root))
        self._edge.append(root)
        self.tiles += 1
        return nodes

    def root(self, rest: Sequence[bytes] = ()) -> bytes:
        """The root over the tiles so far and then `rest`, less than a tile of leaves."""
        return join(self._edge + ([root_of(rest)] if rest else []))


def inclusion_proof(index: int, size: int, subtrees: Subtrees) -> list[bytes]:
    proof = []
    start, end = 0, size
    while end - start > 1:
        split = start + (1 << ((end - start - 1).bit_length() - 1))
        if index < split:
            proof.append(range_root(split, end, subtrees))
            end = split
        else:
            proof.append(range_root(start, split, subtrees))
            start = split
    return proof[::-1]


def is_included(leaf: bytes, index: int, size: int, proof: Iterable[bytes], root: bytes) -> bool:
    if not 0 <= index < size:
        return False
    node, last = leaf_hash(leaf), size - 1
    for sibling in proof:
        if last == 0:
            return False
        if index % 2 or index == last:
            node = node_hash(sibling, node)
            while index and not index % 2:
                index, last = index >> 1, last >> 1
        else:
            node = node_hash(node, sibling)
        index, last = index >> 1, last >> 1
    return last == 0 and node == root
