"""To write the schemas again: python -m tests.transport.recipes.test_schemas"""

import json

import msgspec
import pytest
from jsonschema import Draft202012Validator

from projections.receipts.receipt import Receipt
from tests.support import term_mcp
from transport.recipes.schema import SHIPPED, Recipe

TYPES = {"receipt": Receipt, "recipe": Recipe}


def path_of(name):
    return SHIPPED / "schemas" / f"{name}.schema.json"


def generated(name):
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect, **msgspec.json.schema(TYPES[name])}


def validator(name):
    return Draft202012Validator(json.loads(path_of(name).read_text()))


@pytest.mark.parametrize("name", TYPES)
def test_the_shipped_schema_is_current(name):
    Draft202012Validator.check_schema(generated(name))
    assert validator(name).schema == generated(name), __doc__


def test_a_real_receipt_fits_and_an_extra_field_does_not(workspace):
    receipt = json.loads(term_mcp("run", "pwd", "--json").stdout)
    validator("receipt").validate(receipt)
    assert not validator("receipt").is_valid({**receipt, "note": ""})


if __name__ == "__main__":
    for name in TYPES:
        path_of(name).write_text(json.dumps(generated(name), indent=2) + "\n")
