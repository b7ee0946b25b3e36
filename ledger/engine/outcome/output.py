"""Takes a run's output as it comes, redacts and keeps it, and passes it on to a listener."""

from collections.abc import Callable

from anyio.lowlevel import checkpoint

from ledger.format.output import Output
from ledger.format.vocabulary import OutputStream
from ledger.redaction.redactor import Redactor
from ledger.sandbox.capture import Capture

# A listener that returns True only samples the output, and may miss the middle of a flood.
Listener = Callable[[OutputStream, bytes], bool | None]


class RunOutput:
    def __init__(
        self, redactor: Redactor, max_bytes: int, listener: Listener | None, *, is_job: bool
    ) -> None:
        self._captures: dict[OutputStream, Capture] = {
            "stdout": Capture(redactor, max_bytes),
            "stderr": Capture(redactor, max_bytes),
        }
        self._listener = listener
        self._may_skip = listener is None
        self._is_job = is_job

    def receive(self, stream: OutputStream, data: bytes) -> None:
        if self._is_job:
            self._captures[stream].learn_new_secrets()
        self._pass_on(stream, self._captures[stream].feed(data, may_skip=self._may_skip))

    def snapshot(self) -> Output:
        return Output(self._captures["stdout"].snapshot(), self._captures["stderr"].snapshot())

    async def finish(self) -> None:
        for stream, capture in self._captures.items():
            while capture.work_off():
                await checkpoint()
            self._pass_on(stream, capture.finish())

    def _pass_on(self, stream: OutputStream, clean: bytes) -> None:
        if clean and self._listener:
            self._may_skip = bool(self._listener(stream, clean))
