"""What changed in the workspace, for people: entries, net changes and diffs."""
