"""What another operator's policy would have said of past commands, from recorded facts alone."""

import math
from functools import lru_cache

from msgspec import Struct

from ledger.config.policy_file import OperatorPolicy
from ledger.config.settings import OTHER_TIMEOUT, PARSERS, READ_TIMEOUT
from ledger.format.bodies import Ruling
from ledger.format.codec import decode_private
from ledger.format.events import PlanDrafted, PolicyDecided, SettingsRecorded
from ledger.format.vocabulary import Verdict
from ledger.format.words import has_new_word
from ledger.plan.plan_events import Story
from ledger.policy.verdict import VerdictRules, only_reads, rejudge
from projections.display.stages import stage_text
from projections.query.replay import Replay

_ENGINES_REMEMBERED = 256


class Difference(Struct, frozen=True):
    version: int
    # The index of the recorded decision.
    index: int
    command: str
    was: Verdict
    would_be: Verdict
    # The stages that would ask or be blocked, after the one that says if bash runs the line.
    stages: list[str]


class Counts(Struct):
    """Of commands: each version of a plan is one."""

    judged: int = 0
    differing: int = 0
    # Erased, withheld, or recorded in the words of a later release.
    unjudged: int = 0


class PolicyReplay:
    """Each version of a plan is judged in the mode and under the settings of its own day."""

    def __init__(self, replay: Replay, policy: OperatorPolicy) -> None:
        self.counts = Counts()
        self._replay, self._policy = replay, policy
        self._settings = lru_cache(_ENGINES_REMEMBERED)(self._recorded_settings)

    def differences(self, story: Story) -> list[Difference]:
        found, terms = [], None
        for event in story.events:
            public = event.public
            if isinstance(public, PlanDrafted):
                terms = public
            elif isinstance(public, PolicyDecided) and (other := self._judge(story, terms, public)):
                found.append(other)
        self.counts.differing += len(found)
        return found

    def _judge(
        self, story: Story, terms: PlanDrafted | None, decision: PolicyDecided
    ) -> Difference | None:
        draft, ruling = story.private(terms), story.private(decision)
        if "undo_by_person" in decision.codes:
            # No policy applies to it.
            return None
        settings = self._settings(decision.engine)
        is_beyond_us = story.plan.has_unknown or (ruling and has_new_word(ruling, Ruling))
        if is_beyond_us or not (terms and draft and ruling and settings):
            self.counts.unjudged += 1
            return None
        self.counts.judged += 1
        rules = VerdictRules(
            mode=terms.mode,
            allow_network=terms.allow_network,
            network_limit=terms.network_limit,
            sandbox_level=terms.sandbox,
            sandbox_choice=settings[0],
            operator_policy=self._policy,
        )
        usual_ms = (READ_TIMEOUT if only_reads(ruling.stages) else OTHER_TIMEOUT) * 1000
        is_long = draft.timeout_ms > (settings[1] or usual_ms)
        verdict = rejudge(ruling.stages, rules, draft.workspace, is_long=is_long)
        if verdict == decision.verdict:
            return None
        stages = [
            stage_text(stage)
            for stage in (ruling.stages if verdict != "run" else ())
            if stage.rule == "shell.bash"
            or rejudge([stage], rules, draft.workspace, is_long=False) == verdict
        ]
        was = decision.verdict
        return Difference(terms.version, decision.index, draft.command, was, verdict, stages)

    def _recorded_settings(self, engine: str) -> tuple[str, int] | None:
        """The choice of sandbox and the default timeout, which is 0 if it went by the class."""
        for event in self._replay.stream(engine, self._replay.report.sound):
            if isinstance(event.public, SettingsRecorded) and event.private is not None:
                settings = decode_private(event.public, event.private).settings
                try:
                    text = settings["COMMAND_TIMEOUT"]
                    seconds = PARSERS["COMMAND_TIMEOUT"](text) if text else 0
                    return settings["SANDBOX"], math.ceil(seconds * 1000)
                except (KeyError, ValueError):
                    return None
        return None
