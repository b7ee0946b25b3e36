"""Every stored byte: event types, their encoding, the Merkle tree and checkpoints."""
