"""What leaves the ledger as a file: bundles, receipts, spreadsheets and reports."""
