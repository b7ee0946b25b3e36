"""Where the commands inside a group, a loop or xargs read and write.

The runner joins programs only. Output that flows from one of our own constructs into a pipe is
held in memory, then fed on.
"""

from collections.abc import Sequence

from msgspec import Struct, structs

from ledger.sandbox.spawn import Redirect

# The command's own stdout (1) or stderr (2), a file to append to, or held output.
Sink = int | str | bytearray


class Streams(Struct, frozen=True):
    # The command's own stdin, a file, or held output.
    source: str | bytes | None = None
    out: Sink = 1
    err: Sink = 2

    def redirected(self, redirects: Sequence[Redirect]) -> "Streams":
        source, sinks = self.source, {1: self.out, 2: self.err}
        for redirect in redirects:
            target = redirect.target
            if isinstance(target, int):
                sinks[redirect.fd] = sinks[target]
            elif redirect.fd == 0:
                source = target
            elif isinstance(target, str):
                sinks[redirect.fd] = target
        return Streams(source, sinks[1], sinks[2])

    def without_input(self) -> "Streams":
        return structs.replace(self, source="/dev/null")

    @property
    def runner_stdout(self) -> Sink:
        """What a pipeline's own stdout stands for."""
        for sink in (self.out, self.err):
            if sink == 1 or isinstance(sink, bytearray):
                return sink
        return 1

    def redirects(self, *, first: bool, last: bool) -> list[Redirect]:
        """For a program at this place in a pipeline. They come before its own."""
        found = []
        if first and self.source is not None:
            kind = isinstance(self.source, bytes)
            found.append(Redirect(0, "data" if kind else "read", self.source))
        if last and self.err is self.runner_stdout:
            found.append(Redirect(2, "duplicate", 1))
        if last and self.out == 2:
            found.append(Redirect(1, "duplicate", 2))
        elif last and isinstance(self.out, str):
            found.append(Redirect(1, "append", self.out))
        if isinstance(self.err, str):
            found.append(Redirect(2, "append", self.err))
        return found
