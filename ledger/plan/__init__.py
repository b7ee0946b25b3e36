"""A plan's state machine. Nothing here reads a clock, a disk or a random source."""
