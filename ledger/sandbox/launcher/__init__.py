"""The process inside a sandbox that starts commands. `wire` says how the server talks to it.

A command may wait for it to start, so it uses `_socket` and `_signal`, as the hook does: `socket`
and `signal` import `enum`.
"""
