"""The private loopback that commands share, and the proxy that is their only way out of it."""
