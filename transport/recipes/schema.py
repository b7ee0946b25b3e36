"""Recipes in schema 1.0: their types, and reading one with every structural fault named."""

import json
import os
import re
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from ledger.errors import BadInput, NotFound
from ledger.files import read_user_text
from projections import strict_json

MAX_RECIPE_BYTES = 64 * 1024
SHIPPED = Path(__file__).parents[2] / "recipes"

Always = Annotated[bool, Meta(extra_json_schema={"const": True})]
Never = Annotated[bool, Meta(extra_json_schema={"const": False})]
Withheld = Literal["[REDACTED FOR SHARING]"]
_TYPES: dict[str, tuple[Any, str]] = {
    "object": (dict, "an object in { }"),
    "array": (list, "a list in [ ]"),
    "string": (str, "text in quotes"),
    "integer": (int, "a whole number without quotes"),
}


class _Closed(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Permissions(_Closed, frozen=True):
    mode: Literal["inspect"]
    network: Never
    writes: Never


class Limits(_Closed, frozen=True):
    timeout_seconds: Annotated[int, Meta(ge=1, le=30)]
    max_output_bytes: Annotated[int, Meta(ge=1024, le=1 << 20)]


class RecipeStep(_Closed, frozen=True):
    name: Annotated[str, Meta(min_length=3, max_length=80)]
    command: Annotated[str, Meta(min_length=2, max_length=1000)]
    expected_status: Literal["succeeded"]
    cwd: Annotated[str, Meta(min_length=1)] | UnsetType = UNSET


class SampleReceipt(_Closed, frozen=True):
    sharing_redacted: Always
    status: Literal["succeeded"]
    risk: Literal["low"]
    command: Withheld
    cwd: Withheld
    stdout: Withheld
    stderr: Withheld


class Recipe(_Closed, frozen=True):
    schema_version: Literal["1.0"]
    id: Annotated[
        str,
        Meta(
            pattern="^[a-z0-9]+(?:-[a-z0-9]+)*$",
            description="lower-case words or digits joined by hyphens",
        ),
    ]
    title: Annotated[str, Meta(min_length=5, max_length=80)]
    intent: Annotated[str, Meta(min_length=10, max_length=300)]
    prerequisites: Annotated[list[Annotated[str, Meta(min_length=2)]], Meta(min_length=1)]
    permissions: Permissions
    risk: Literal["low"]
    limits: Limits
    steps: Annotated[list[RecipeStep], Meta(min_length=1, max_length=6)]
    expected_output: Annotated[str, Meta(min_length=5, max_length=300)]
    sample_receipt: SampleReceipt

    def sha256(self) -> str:
        """Of the sorted, compact JSON, so that how the file was saved does not matter."""
        return sha256(msgspec.json.encode(self, order="sorted")).hexdigest()


class Fault(Struct, frozen=True):
    # Such as `steps[0].command`; empty for the file as a whole.
    place: str
    message: str


class ParsedRecipe(Struct, frozen=True):
    # None if there are faults.
    recipe: Recipe | None
    faults: list[Fault]
    # Place, command and cwd of each step that has a command, whatever else is wrong.
    commands: list[tuple[str, str, str | None]] = []


def shipped_paths() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED.glob("*.json"))}


def locate(name_or_file: str) -> Path:
    """A shipped name wins, so that no file in the workspace can pass for that recipe."""
    shipped = shipped_paths()
    path = shipped.get(name_or_file.lower()) or Path(os.path.expanduser(name_or_file))
    if not os.path.exists(path):
        raise NotFound(
            f"There is no recipe or file {name_or_file}. Give a JSON file, or one of "
            f"{', '.join(shipped)}."
        )
    return path


def read_recipe(path: Path) -> ParsedRecipe:
    try:
        document = _decode(path)
    except BadInput as problem:
        return ParsedRecipe(None, [Fault("", str(problem))])
    schema = msgspec.json.schema(Recipe)
    faults = list(_faults(document, schema, schema["$defs"], ""))
    # Not strict, because to JSON Schema 10.0 is an integer.
    recipe = None if faults else msgspec.convert(document, Recipe, strict=False)
    return ParsedRecipe(recipe, faults, list(_commands(document)))


def _decode(path: Path) -> Any:
    data = read_user_text(path, "recipe", MAX_RECIPE_BYTES).encode()
    try:
        return strict_json.decode(data, Any)
    except strict_json.Malformed as fault:

        def as_line(offset: re.Match[str]) -> str:
            return "line " + str(data.count(b"\n", 0, int(offset[1])) + 1)

        cause = re.sub(r"byte (\d+)", as_line, str(fault))
        raise BadInput(f"The file {cause}. Write one JSON object, without comments.") from fault


def _commands(document: Any) -> Iterator[tuple[str, str, str | None]]:
    steps = document.get("steps") if isinstance(document, dict) else None
    for number, step in enumerate(steps if isinstance(steps, list) else ()):
        if isinstance(step, dict) and isinstance(command := step.get("command"), str):
            cwd = step.get("cwd")
            yield f"steps[{number}]", command, cwd if isinstance(cwd, str) else None


def _faults(
    value: Any, schema: dict[str, Any], definitions: dict[str, Any], place: str
) -> Iterator[Fault]:
    """Walks the generated schema, because msgspec itself stops at the first fault."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    if wanted := _unmet(value, schema):
        yield Fault(place, f"Must be {wanted}, not {_shown(value)}.")
    if isinstance(value, list) and "items" in schema:
        for number, item in enumerate(value):
            yield from _faults(item, schema["items"], definitions, f"{place}[{number}]")
    elif isinstance(value, dict) and "properties" in schema:
        known, prefix = schema["properties"], f"{place}." if place else ""
        for name, item in value.items():
            if name in known:
                yield from _faults(item, known[name], definitions, prefix + name)
            else:
                yield Fault(prefix + name[:80], f"Is not a field. Use {', '.join(known)}.")
        for name in schema["required"]:
            if name not in value:
                yield Fault(prefix + name, "Is missing. Add it.")


def _unmet(value: Any, schema: dict[str, Any]) -> str | None:
    """What `value` should have been, leaving aside what it contains."""
    if "const" in schema or "enum" in schema:
        (only,) = schema.get("enum") or (schema["const"],)
        return None if type(value) is type(only) and value == only else json.dumps(only)
    kind, in_words = _TYPES[schema["type"]]
    is_whole = isinstance(value, float) and value.is_integer()
    if (int if is_whole else type(value)) is not kind:
        return in_words
    if "pattern" in schema and not re.fullmatch(schema["pattern"], value):
        return str(schema["description"])
    for suffix, unit in (("imum", ""), ("Length", " characters long"), ("Items", " items long")):
        least, most = schema.get(f"min{suffix}"), schema.get(f"max{suffix}")
        if least is not None:
            size = len(value) if unit else value
            if size < least or size > (most or size):
                return f"from {least} to {most}{unit}" if most else f"{least} or more{unit}"
    return None


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return "an object"
    if isinstance(value, list):
        return f"a list of {len(value)}"
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:60]}..."
