"""What is in the workspace, what changed there, and the earlier contents of its files."""
