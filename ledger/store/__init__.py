"""The ledger's database and keys: reading, appending and signing."""
