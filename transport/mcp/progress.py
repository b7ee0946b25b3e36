"""Progress notifications, for a client that asked for them with a token."""

import asyncio

from ledger.format.vocabulary import OutputStream
from ledger.text import visible, without_terminal_escapes
from transport.mcp import wire
from transport.mcp.call import Call

INTERVAL_S = 1
_LAST_LINE_BYTES = 200


class ProgressNotifier:
    """Once a second: how long the call has waited, and for what."""

    def __init__(self, call: Call, *, is_wanted: bool = True) -> None:
        self.activity = "Running"
        self._outlet = call.outlet
        self._token = call.params.meta.progress_token if is_wanted and call.params.meta else None
        self._seconds = 0
        self._latest = b""
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> "ProgressNotifier":
        if self._token is not None:
            self._timer = asyncio.get_running_loop().call_later(INTERVAL_S, self._report)
        return self

    def __exit__(self, *_: object) -> None:
        if self._timer:
            self._timer.cancel()

    def listener(self, _: OutputStream, data: bytes) -> bool:
        self._latest = data[-_LAST_LINE_BYTES:]
        return True

    def _report(self) -> None:
        self._seconds += INTERVAL_S
        lines = without_terminal_escapes(self._latest.decode(errors="ignore")).strip().splitlines()
        message = f"{self.activity}: {visible(lines[-1])}" if lines else self.activity
        params = {"progressToken": self._token, "progress": self._seconds, "message": message}
        self._outlet.send(wire.request_message("notifications/progress", params))
        self._timer = asyncio.get_running_loop().call_later(INTERVAL_S, self._report)
