"""`receipt validate` and `receipt show`."""

import os
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from cli import context
from cli.terminal.input_file import input_file
from cli.terminal.output import JsonFlag, print_json, say
from ledger.errors import BadInput
from ledger.store.home import Home, read_key
from ledger.text import visible
from projections.receipts.check import Checked, check_receipts
from projections.receipts.receipt import Receipt

MAX_LISTED_ERRORS = 100

File = Annotated[
    str, typer.Argument(metavar="FILE", help="One receipt, or one a line; - for stdin.")
]


def validate(
    file: File,
    structure_only: Annotated[
        bool, typer.Option("--structure-only", help="Check the schema, not the signature.")
    ] = False,
    key_env: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Check with the key in this environment variable."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check receipts against schema 1.0 and their signatures, by default with this machine's key.

    Example: term-mcp export | term-mcp receipt validate -
    """
    if structure_only and key_env:
        raise BadInput("--structure-only checks no signature, so it takes no --key-env. Drop one.")
    key = None if structure_only else _key(key_env)
    total, invalid, errors = 0, 0, []
    for checked in _checked(file, key):
        total += 1
        invalid += checked.error is not None
        if checked.error and invalid <= MAX_LISTED_ERRORS:
            errors.append(checked)
    if as_json:
        listed = [{"line": fault.line, "error": f"The receipt {fault.error}."} for fault in errors]
        counts = {"receipts": total, "invalid": invalid, "signatures_checked": key is not None}
        print_json({"ok": not invalid, **counts, "errors": listed})
    else:
        for fault in errors:
            print(_complaint(fault))
        checks = "structure only" if structure_only else "structure and signature"
        print(
            f"{'FAILED' if invalid else 'OK'}: {total - invalid:,} of {total:,} valid ({checks})."
        )
        if not key_env and any(fault.receipt for fault in errors):
            say("A receipt from elsewhere needs its own key: pass --key-env NAME.")
    sys.exit(1 if invalid else 0)


def show(file: File, as_json: JsonFlag = False) -> None:
    """Print receipts for reading. This checks their structure, not their signatures.

    Example: term-mcp run --json "ls" | term-mcp receipt show -
    """
    failed, gap = False, ""
    for checked in _checked(file, None):
        if checked.receipt is None:
            say(_complaint(checked))
            failed = True
        elif as_json:
            print_json(checked.receipt)
        else:
            print(gap + "\n".join(_described(checked.receipt)))
            gap = "\n"
    sys.exit(1 if failed else 0)


def _checked(name: str, key: bytes | None) -> Iterator[Checked]:
    is_empty = True
    with input_file(name, "receipt file") as file:
        for checked in check_receipts(file, key):
            is_empty = False
            yield checked
    if is_empty:
        yield Checked(1, None, "is missing: the file is empty")


def _key(variable: str | None) -> bytes:
    if variable is not None:
        if not os.environ.get(variable):
            raise BadInput(
                "The variable that --key-env names is not set. Give its name, not its value, "
                "and export it first."
            )
        return os.fsencode(os.environ[variable])
    path = Home(context.settings().term_mcp_home).receipt_key
    if not path.exists():
        raise BadInput(
            "This machine has no receipt key yet. Pass the signer's key with --key-env NAME, or "
            "use --structure-only."
        )
    return read_key(path)


def _complaint(fault: Checked) -> str:
    return visible(f"The receipt at line {fault.line} {fault.error}.")


def _described(receipt: Receipt) -> Iterator[str]:
    policy = receipt.policy
    ending = f", exit code {receipt.exit_code}" if receipt.exit_code is not None else ""
    if receipt.signal:
        ending += f", signal {receipt.signal}"
    verdict = "needs approval" if policy.requires_approval else "allowed"
    fields = {
        "Receipt": receipt.id + (" (share-safe)" if receipt.sharing_redacted is True else ""),
        "Plan": receipt.plan_id if receipt.plan_id != receipt.id else "",
        "Session": receipt.session_id,
        "Command": receipt.command,
        "Folder": receipt.cwd,
        "Policy": f"{verdict if policy.allowed else 'blocked'}, risk {receipt.risk}, "
        f"{receipt.mode} mode",
        "Reasons": "\n".join(policy.reasons),
        "Approved": "yes" if receipt.approved else "no",
        "Status": receipt.status + ending,
        "Started": receipt.started_at,
        "Finished": f"{receipt.finished_at} ({receipt.duration_ms:,} ms)",
        "Stdout": receipt.stdout,
        "Stderr": receipt.stderr,
        "Truncated": "yes" if receipt.output_truncated else "",
        "Signature": f"{receipt.signature} (not checked)",
    }
    for label, text in fields.items():
        for number, line in enumerate(text.removesuffix("\n").split("\n") if text else ()):
            shown = visible(line, keep="\t")
            yield f"{'' if number else label:<10} {shown}"
