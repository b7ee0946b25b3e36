"""Read-only checklists that run by name."""
