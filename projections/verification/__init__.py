"""Checking that a ledger is what its checkpoints signed."""
