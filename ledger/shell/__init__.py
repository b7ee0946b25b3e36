"""Reads bash's syntax. Nothing here judges or runs a command."""
