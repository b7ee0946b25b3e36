"""The advisor's side of the console. It is handed text and settings, and never the engine."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Annotated

from msgspec import Meta, Struct

from ledger.config.settings import Settings
from ledger.errors import Problem
from ledger.text import visible
from transport.console.advisor import Message, advise
from transport.console.text import readable


class Conversation(Struct, frozen=True, forbid_unknown_fields=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=1000)]


async def advice(
    settings: Settings, redact: Callable[[str], str], conversation: Conversation
) -> AsyncGenerator[object, None]:
    messages = [Message(said.role, redact(said.content)) for said in conversation.messages]
    try:
        async with aclosing(advise(settings, messages)) as pieces:
            async for piece in pieces:
                text = readable(piece.text.replace("\r\n", "\n"), keep="\n\t")
                yield {"kind": piece.kind, "text": text}
    except Problem as problem:
        yield {"kind": "error", "text": visible(str(problem))}
