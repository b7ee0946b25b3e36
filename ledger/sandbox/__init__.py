"""Confined processes, what they can reach, and their output."""
