"""The process inside a sandbox that starts commands. `wire` says how the server talks to it."""
