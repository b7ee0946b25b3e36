"""The team mirror: signed events copied to PostgreSQL and audited there."""
