"""Backing up, erasing, pruning and archiving a ledger."""
