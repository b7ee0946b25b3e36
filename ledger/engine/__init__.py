"""Takes each command down the one path, from its intent to its outcome."""
