"""What a host calls before and after each of its own tools."""
