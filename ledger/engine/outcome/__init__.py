"""What a run leaves for its caller: its output, and the notes that explain it."""
