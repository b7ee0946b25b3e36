"""Connects agent hosts to term-mcp."""
