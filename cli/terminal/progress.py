"""A progress bar on stderr, for a terminal, once the work has taken long enough to need one."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_QUIET_S = 0.4


@contextmanager
def progress_bar(label: str, *, enabled: bool = True) -> Iterator[Callable[[int, int], None]]:
    """Yields a function to call with the amount done and the total."""
    began = time.monotonic()
    update: Callable[[int, int], None] | None = None

    def report(done: int, total: int) -> None:
        nonlocal update
        if (
            update is None
            and enabled
            and sys.stderr.isatty()
            and time.monotonic() - began > _QUIET_S
        ):
            update = _show(label, shown)
        if update:
            update(done, total)

    with ExitStack() as shown:
        yield report


def _show(label: str, shown: ExitStack) -> Callable[[int, int], None]:
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(
        console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False
    )
    task = shown.enter_context(bar).add_task(label)
    return lambda done, total: bar.update(task, completed=done, total=total, refresh=True)
