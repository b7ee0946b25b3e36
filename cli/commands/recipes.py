"""`recipe list`, `recipe validate` and `recipe run`."""

from typing import TYPE_CHECKING, Annotated

import typer

from cli import context
from cli.terminal.output import JsonFlag, print_json, say
from ledger.text import storable, visible, without_terminal_escapes
from transport.recipes.schema import Fault, RecipeStep, locate, read_recipe, shipped_paths

if TYPE_CHECKING:
    from projections.receipts.receipt import Receipt

Workspace = Annotated[str | None, typer.Option(metavar="DIR", help="Instead of WORKSPACE_ROOT.")]


def list_(json: JsonFlag = False) -> None:
    """List the recipes that come with term-mcp.

    Example: term-mcp recipe list
    """
    shipped = map(read_recipe, shipped_paths().values())
    recipes = [parsed.recipe for parsed in shipped if parsed.recipe]
    if json:
        print_json(recipes)
        return
    for recipe in recipes:
        print(f"{recipe.id:<28}{recipe.title}")


def validate(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="Recipe files or names.")],
    workspace: Workspace = None,
    json: JsonFlag = False,
) -> None:
    """Check recipes against the schema and the policy. Nothing runs.

    Exits with 1 if any has a fault.

    Example: term-mcp recipe validate my-recipe.json --workspace ~/project
    """
    from transport.recipes.run import all_faults

    settings = context.settings(WORKSPACE_ROOT=workspace)
    found = {file: all_faults(read_recipe(locate(file)), settings) for file in files}
    if json:
        print_json([_verdict(file, faults) for file, faults in found.items()])
    else:
        for file, faults in found.items():
            print(_fault_lines(file, faults) or f"{visible(file)}: valid")
    if any(found.values()):
        raise typer.Exit(1)


def run(
    name: Annotated[str, typer.Argument(metavar="FILE|NAME", help="See `recipe list`.")],
    workspace: Workspace = None,
    json: JsonFlag = False,
) -> None:
    """Validate a recipe, then run and record its steps, in inspect mode without the network.

    Exits with 1 if it has a fault or a step does not succeed.

    Example: term-mcp recipe run inspect-repository
    """
    from cli.terminal import event_loop
    from transport.recipes.run import all_faults, run_recipe

    settings = context.settings(WORKSPACE_ROOT=workspace)
    parsed = read_recipe(locate(name))
    recipe, faults = parsed.recipe, all_faults(parsed, settings)
    if faults or recipe is None:
        if json:
            print_json(_verdict(name, faults))
        say(f"{_fault_lines(name, faults)}\nterm-mcp: The recipe is not valid, so nothing ran.")
        raise typer.Exit(1)
    on_step = (lambda *_: None) if json else _print_step
    by = context.operator()
    result = event_loop.run(lambda stop: run_recipe(recipe, settings, by, stop, on_step), settings)
    if json:
        print_json(result)
    done, total = len(result.receipts), len(recipe.steps)
    if not result.ok:
        needs = visible("; ".join(recipe.prerequisites))
        say(f"term-mcp: {recipe.id} stopped at step {done} of {total}. It assumes: {needs}")
        raise typer.Exit(1)
    if not json:
        session = result.receipts[0].session_id[:8]
        say(f"Every step succeeded. For the record: term-mcp ledger replay --session {session}")


def _verdict(file: str, faults: list[Fault]) -> dict[str, object]:
    stored = [Fault(fault.place, storable(fault.message)) for fault in faults]
    return {"file": storable(file), "ok": not faults, "faults": stored}


def _fault_lines(file: str, faults: list[Fault]) -> str:
    parts = (filter(None, (file, fault.place, fault.message)) for fault in faults)
    return "\n".join(visible(": ".join(part)) for part in parts)


def _print_step(step: RecipeStep, receipt: "Receipt") -> None:
    def plain(text: str) -> str:
        text = without_terminal_escapes(text).replace("\r\n", "\n")
        return visible(text, keep="\n\t").rstrip("\n")

    print(f"== {visible(step.name)}\n$ {visible(receipt.command)}")
    print(plain(receipt.stdout) or "(no output)", flush=True)
    if receipt.stderr:
        say(plain(receipt.stderr))
    if receipt.status != "succeeded":
        code = "" if receipt.exit_code is None else f" with exit {receipt.exit_code}"
        say(f"term-mcp: {receipt.status.replace('_', ' ')}{code} (plan {receipt.plan_id[:8]})")
    print(flush=True)
