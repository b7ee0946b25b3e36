"""Makes, checks and logs receipts."""
