"""Confined processes, their output and the files they change."""
