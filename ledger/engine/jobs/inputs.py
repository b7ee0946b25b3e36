"""Input for an interactive run.

Whoever has an input only records it: as given or, where a person must approve it, as a question.
The process that owns the run types what the ledger says is cleared, and nothing else. So an input
is on disk before the program sees it, whichever process and channel it came through.
"""

import os
import re
from typing import Any

from msgspec import Struct

from ledger.config.settings import Settings
from ledger.engine.jobs.prompts import has_words, last_line, prompts_for_password, split_at_answer
from ledger.errors import BadInput, Refusal
from ledger.format import events as e
from ledger.format.bodies import Input, Question
from ledger.format.output import Output
from ledger.ids import new_id
from ledger.plan.actions import Approve, Ask, Caller, Expire, GiveInput
from ledger.plan.lifecycle import ACTIVE, Plan
from ledger.plan.plan_events import Story
from ledger.redaction.redactor import Redactor
from ledger.redaction.rules import MARKER
from ledger.sandbox.job import Job
from ledger.sandbox.launcher.terminal import COLUMNS
from ledger.store.transaction import Transaction
from ledger.text import original, storable

MAX_INPUT_BYTES = 64 * 1024
# Linux silently drops what a line has beyond this.
MAX_LINE_BYTES = 4095
# The echo of such a line fits in one row behind its prompt, where redaction sees it whole.
MAX_SECRET_LINE_BYTES = COLUMNS - 200
MAX_PLAN_EVENTS = 20_000
_MAX_UNREDACTED = 256
_END_OF_INPUT = b"\x04"


class Keys(Struct, frozen=True):
    text: str
    eof: bool = False
    # A person is typing at their own terminal, which is their approval too.
    by_hand: bool = False


class Offer(Struct, frozen=True):
    """An input that is not yet on record."""

    id: str
    by: Caller
    input: Input
    by_hand: bool


class Typist:
    """Types each cleared input into the run that this process owns, once and in order."""

    def __init__(self, job: Job) -> None:
        # By the id of an offer: text that held a secret, which the ledger has redacted.
        self._unredacted: dict[str, str] = {}
        self._job = job
        self._events_seen = 0
        # A password that was just typed, and as much of its echo as has come.
        self._password = self._echo = b""

    @property
    def is_asked_for_secret(self) -> bool:
        return self._job.asks_for_secret

    @property
    def has_process(self) -> bool:
        return self._job.leader() is not None

    def keep_unredacted(self, offer_id: str, text: str) -> None:
        """An offer that is refused or denied is never typed, so the oldest must go."""
        self._unredacted[offer_id] = text
        if len(self._unredacted) > _MAX_UNREDACTED:
            del self._unredacted[next(iter(self._unredacted))]

    def follow(self, story: Story) -> bool:
        """Returns whether it typed anything."""
        has_typed = False
        for event in story.events[self._events_seen :]:
            name, given = _cleared_input(story, event.public)
            if given and (name in self._unredacted or not given.redacted):
                keys = os.fsencode(self._unredacted.pop(name, original(given.text)))
                if given.redacted and _first_line(given.text) == MARKER.decode():
                    self._password, self._echo = keys.splitlines()[0], b""
                if given.eof:
                    # In the middle of a line, the first one only hands that line over.
                    keys += _END_OF_INPUT * (1 if keys[-1:] in b"\r\n" else 2)
                self._job.type(keys)
                has_typed = True
        self._events_seen = len(story.events)
        return has_typed

    def without_password_echo(self, printed: bytes) -> bytes:
        """Some programs ask for a password and leave the terminal's echo on."""
        if not self._password:
            return printed
        password, self._echo = self._password, self._echo + printed
        if len(self._echo) < len(password) and password.startswith(self._echo):
            return b""
        echo, self._password, self._echo = self._echo, b"", b""
        return MARKER + echo.removeprefix(password) if echo.startswith(password) else echo


def offer(
    keys: Keys, by: Caller, printed: Output, redactor: Redactor, typist: Typist | None
) -> Offer:
    """`typist` is None where another process owns the run."""
    if split_at_answer(keys.text, printed)[1]:
        raise Refusal(
            "one_answer_at_a_time",
            "The program has asked a question, and the next may be for a password, which must not "
            "be recorded. Nothing was typed. Send one line at a time.",
        )
    redactor.refresh()
    text = redactor.command(_without_password(keys, printed, typist))
    is_redacted = text != keys.text
    _check_size(keys.text, MAX_SECRET_LINE_BYTES if is_redacted else MAX_LINE_BYTES)
    given = Input(
        actor=by.actor, text=text, eof=keys.eof, redacted=is_redacted, prompt=last_line(printed)
    )
    made = Offer(new_id(), by, given, keys.by_hand)
    if is_redacted:
        if typist is None:
            raise Refusal(
                "not_owner",
                "The text holds a secret, which the ledger cannot carry to the process that runs "
                "the command. Nothing was typed. Send it through the server that started it.",
            )
        typist.keep_unredacted(made.id, keys.text)
    return made


def _without_password(keys: Keys, printed: Output, typist: Typist | None) -> str:
    is_unechoed = typist is not None and typist.is_asked_for_secret
    # An agent's text stays on record where a program has only turned the echo off.
    is_asked = keys.by_hand or last_line(printed).endswith(":")
    line = _first_line(keys.text)
    if has_words(line) and ((is_unechoed and is_asked) or prompts_for_password(printed)):
        return MARKER.decode() + keys.text.removeprefix(line)
    return keys.text


def _first_line(text: str) -> str:
    return re.split(r"[\r\n]", text, maxsplit=1)[0]


def record(transaction: Transaction, plan_id: str, offered: Offer, settings: Settings) -> Story:
    story = transaction.story(plan_id)
    check_takes_input(story.plan, settings)
    if story.plan.question:
        story = transaction.apply(story, Expire())
    if question := story.private(story.plan.question):
        held, given = question.input, offered.input
        if (
            held
            and not held.redacted
            and (held.text, held.eof) == (storable(given.text), given.eof)
        ):
            return story
        raise Refusal(
            "question_open",
            f"Plan {plan_id} waits for a person to answer about "
            f"{'an earlier input' if held else 'a connection'}. Nothing was typed. Send this once "
            "they have.",
        )
    request = story.plan.request
    if request is None and settings.approval_mode == "trusted":
        return transaction.apply(story, GiveInput(offered.by.channel, offered.id, offered.input))
    ask = Ask(
        about="input",
        question=Question(input=offered.input),
        approval_id=offered.id,
        timeout_ms=round(settings.approval_timeout * 1000),
        channels=request.channels if request else settings.approval_channels,
    )
    story = transaction.apply(story, ask)
    if offered.by_hand and offered.by.channel in ask.channels:
        return transaction.apply(story, Approve(offered.by, offered.id))
    return story


def check_takes_input(plan: Plan, settings: Settings) -> None:
    if not plan.is_interactive:
        cause = "is not interactive. Run the command again with `interactive`"
    elif plan.status not in ACTIVE - {"stopping"}:
        cause = "has ended" if plan.end or plan.start else "has not started"
    elif settings.approval_mode == "inspect":
        cause = "runs project code, and inspect mode runs only reads"
    elif plan.length >= MAX_PLAN_EVENTS:
        cause = "has had all the input that one run can take. Start another"
    else:
        return
    raise Refusal("takes_no_input", f"Nothing was typed: plan {plan.id} {cause}.")


def _cleared_input(story: Story, event: e.Public[Any]) -> tuple[str, Input | None]:
    if isinstance(event, e.InputGiven):
        return event.input_id, story.private(event)
    if isinstance(event, e.QuestionAnswered) and event.approved:
        question = story.private(story.question(event.approval_id))
        return event.approval_id, question.input if question else None
    return "", None


def _check_size(text: str, most_line_bytes: int) -> None:
    data = os.fsencode(text)
    if len(data) > MAX_INPUT_BYTES or any(len(x) > most_line_bytes for x in data.split(b"\n")):
        raise BadInput(
            f"This input can have {MAX_INPUT_BYTES:,} bytes, in lines of {most_line_bytes:,} at "
            "most. Nothing was typed. Split it, or put it in a file."
        )
