"""Finds and replays plans."""
