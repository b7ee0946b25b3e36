"""The write side: the only code that appends an event or starts a command."""
