"""Errors meant for people. Each message names the cause and the fix; programs match on `code`."""


class Problem(Exception):
    code = "problem"
    exit_code = 1


class BadInput(Problem):
    """An argument, a setting or a file that the user can correct."""

    code = "bad_input"
    exit_code = 2


class NotFound(BadInput):
    code = "not_found"


class Refusal(Problem):
    """A well-formed request that the state of a plan or grant forbids. Nothing was changed."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class LedgerUnavailable(Problem):
    """The disk refused a read or a write. It may work again later."""

    code = "ledger_unavailable"


class LedgerDamaged(Problem):
    """What is stored contradicts itself. Trying again will not help."""

    code = "ledger_damaged"
