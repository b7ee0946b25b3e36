"""Removes secrets from commands and their output."""
