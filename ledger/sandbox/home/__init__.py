"""What writes and project code find in $HOME: the tools' caches and settings, and no secret."""
