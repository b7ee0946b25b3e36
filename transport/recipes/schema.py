"""Recipes in schema 1.0: their types, and reading one with every structural fault named."""

import json
import os
import re
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from ledger.errors import BadInput, NotFound
from ledger.files import read_user_text
from projections import strict_json

if TYPE_CHECKING:
    from jsonschema import ValidationError

MAX_RECIPE_BYTES = 64 * 1024
SHIPPED = Path(__file__).parents[2] / "recipes"

Withheld = Literal["[REDACTED FOR SHARING]"]
_ID = "^[a-z0-9]+(?:-[a-z0-9]+)*"
_TYPES = {
    "object": "an object in { }",
    "array": "a list in [ ]",
    "string": "text in quotes",
    "integer": "a whole number without quotes",
}
_UNITS = {"imum": "", "Length": " characters long", "Items": " items long"}


class _Closed(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Permissions(_Closed, frozen=True):
    mode: Literal["inspect"]
    network: Literal[False]
    writes: Literal[False]


class Limits(_Closed, frozen=True):
    timeout_seconds: Annotated[int, Meta(ge=1, le=30)]
    max_output_bytes: Annotated[int, Meta(ge=1024, le=1 << 20)]


class RecipeStep(_Closed, frozen=True):
    name: Annotated[str, Meta(min_length=3, max_length=80)]
    command: Annotated[str, Meta(min_length=2, max_length=1000)]
    expected_status: Literal["succeeded"]
    cwd: Annotated[str, Meta(min_length=1)] | UnsetType = UNSET


class SampleReceipt(_Closed, frozen=True):
    sharing_redacted: Literal[True]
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
            # Python's `$`, unlike JSON Schema's, also matches before a final newline.
            pattern=_ID + r"\Z",
            extra_json_schema={"pattern": _ID + "$"},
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
    commands = list(_commands(document))
    try:
        return ParsedRecipe(msgspec.convert(document, Recipe), [], commands)
    except msgspec.ValidationError:
        if faults := _faults(document):
            return ParsedRecipe(None, faults, commands)
    try:
        # Not strict, because to JSON Schema 10.0 is an integer.
        return ParsedRecipe(msgspec.convert(document, Recipe, strict=False), [], commands)
    except msgspec.ValidationError as error:
        return ParsedRecipe(None, [Fault("", f"{error}.")], commands)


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


def _faults(document: Any) -> list[Fault]:
    """msgspec stops at the first fault. jsonschema finds all, but is slow to load."""
    from jsonschema import Draft202012Validator

    errors = Draft202012Validator(msgspec.json.schema(Recipe)).iter_errors(document)
    return list(dict.fromkeys(fault for error in errors for fault in _in_our_words(error)))


def _in_our_words(error: "ValidationError") -> list[Fault]:
    schema, value, keyword = error.schema, error.instance, error.validator
    place = error.json_path.removeprefix("$").removeprefix(".")
    prefix = f"{place}." if place else ""
    if keyword == "required":
        missing = (name for name in schema["required"] if name not in value)
        return [Fault(prefix + name, "Is missing. Add it.") for name in missing]
    if keyword == "additionalProperties":
        known = schema["properties"]
        message = f"Is not a field. Use {', '.join(known)}."
        return [Fault(prefix + name[:80], message) for name in value if name not in known]
    if "enum" in schema:
        wanted = json.dumps(schema["enum"][0])
    elif keyword == "type":
        wanted = _TYPES[schema["type"]]
    elif keyword == "pattern":
        wanted = schema["description"]
    else:
        measure = keyword.removeprefix("min").removeprefix("max")
        least, most = schema[f"min{measure}"], schema.get(f"max{measure}")
        wanted = (f"from {least} to {most}" if most else f"{least} or more") + _UNITS[measure]
    return [Fault(place, f"Must be {wanted}, not {_shown(value)}.")]


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return "an object"
    if isinstance(value, list):
        return f"a list of {len(value)}"
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:60]}..."
