"""Runs a command line that policy has cleared."""
