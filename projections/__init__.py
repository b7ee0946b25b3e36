"""The read side: everything here is rebuilt from the ledger."""
