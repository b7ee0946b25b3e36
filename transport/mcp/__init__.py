"""The Model Context Protocol: one dispatcher and one catalog for every transport."""
