"""The `term-mcp` command."""
