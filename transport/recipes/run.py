"""Judging and running recipes. Whatever the operator's mode and rules, a step may only read."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from ledger.config.boundary import Boundary
from ledger.config.environment import Environment
from ledger.config.policy_file import load_operator_policy
from ledger.config.settings import Settings, check_workspace
from ledger.engine.engine import Engine
from ledger.engine.request import Request
from ledger.engine.sessions import Session
from ledger.errors import Refusal
from ledger.format.bodies import Origin
from ledger.format.events import PolicyDecided
from ledger.plan.actions import Caller, Cancel
from ledger.plan.plan_events import Story
from ledger.policy.decision import Decision
from ledger.policy.policy import Policy
from ledger.policy.verdict import CODE_OF_KIND, CODES
from projections.receipts.proven import receipt_of
from projections.receipts.receipt import Receipt
from transport.app import new_engine
from transport.recipes.schema import Fault, ParsedRecipe, Recipe, RecipeStep

_ONLY_READS = "A recipe's steps may only read, in any mode and whatever policy.toml allows."
_STOP_CHECK_S = 0.1


class RecipeRun(Struct, frozen=True):
    ok: bool
    recipe_id: str
    recipe_sha256: str
    # One for each step that was tried. The run ends at the first that does not succeed.
    receipts: list[Receipt]


def all_faults(parsed: ParsedRecipe, settings: Settings) -> list[Fault]:
    """The structural faults, then what policy has against each step. Nothing is recorded."""
    settings = _read_only(settings)
    check_workspace(settings)
    operator = load_operator_policy(settings)
    environment = Environment(settings, operator.pass_variables)
    # A recipe is valid on any machine. A weaker sandbox refuses a step in bash when it runs.
    policy = Policy(settings, operator, Boundary(settings, operator), environment, "full")
    faults = list(parsed.faults)
    for place, command, cwd in parsed.commands:
        decision = policy.judge(command, cwd=cwd, literal_globs=True).decision
        if not _is_unasked_read(decision):
            field = "command" if decision.words or not cwd or _is_sound(policy, cwd) else "cwd"
            faults.append(Fault(f"{place}.{field}", _objection(decision)))
    return faults


async def run_recipe(
    recipe: Recipe,
    settings: Settings,
    by: Caller,
    stop: asyncio.Event,
    on_step: Callable[[RecipeStep, Receipt], None],
) -> RecipeRun:
    origin = Origin(recipe_id=recipe.id, recipe_sha256=recipe.sha256())
    session, receipts = Session.mint(), []
    async with new_engine(_read_only(settings)) as engine:
        for step in recipe.steps:
            request = Request(
                command=step.command,
                cwd=step.cwd or None,
                intent=step.name,
                # Both limits are ceilings, and so are the operator's.
                timeout_seconds=min(
                    recipe.limits.timeout_seconds, settings.default_timeout(is_read=True)
                ),
                max_output_bytes=recipe.limits.max_output_bytes,
                literal_globs=True,
                origin=origin,
            )
            story = await engine.submit(request, by, session, start=False)
            story = await _finish(engine, story, by, stop)
            receipts.append(await receipt_of(engine.reader, story.plan.id))
            on_step(step, receipts[-1])
            if receipts[-1].status != step.expected_status:
                return RecipeRun(False, recipe.id, origin.recipe_sha256, receipts)
    return RecipeRun(True, recipe.id, origin.recipe_sha256, receipts)


async def _finish(engine: Engine, story: Story, by: Caller, stop: asyncio.Event) -> Story:
    # The workspace may have changed since validation, so the recorded decision is what counts.
    assert story.plan.decision
    may_run = _is_unasked_read(story.plan.decision)
    while may_run and not (story.plan.end or stop.is_set()):
        story = await engine.follow(story, by, _STOP_CHECK_S)
    if not story.plan.end:
        with suppress(Refusal):
            await engine.act(story.plan.id, Cancel(by, "Interrupted." if may_run else _ONLY_READS))
    return await engine.follow(story, by, math.inf)


def _read_only(settings: Settings) -> Settings:
    return replace(settings, approval_mode="inspect", allow_network=False)


def _is_unasked_read(decision: Decision | PolicyDecided) -> bool:
    return decision.verdict == "run" and decision.kind == "read" and not decision.writes


def _is_sound(policy: Policy, cwd: str) -> bool:
    return policy.judge("true", cwd=cwd).decision.kind == "read"


def _objection(decision: Decision) -> str:
    if decision.kind in ("read", "never"):
        return " ".join(decision.reasons)
    # Policy's own reasons would suggest another mode or a rule, and neither would help.
    return f"{CODES[CODE_OF_KIND[decision.kind]]} {_ONLY_READS}"
