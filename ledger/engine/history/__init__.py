"""The workspace's history on the one path: saving around runs, undo, and hosts' edits."""
