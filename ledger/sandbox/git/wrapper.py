"""The script that stands in front of git for writes and project code, and what it reports back."""

import json
import os
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress

from msgspec.structs import replace

from ledger.config.git_config import read_config
from ledger.files import entries
from ledger.sandbox.connection import INTERPRETER
from ledger.sandbox.git.user_settings import UserSettings
from ledger.sandbox.set_aside import replace_file
from ledger.sandbox.spawn import Spawn
from ledger.text import visible

# The preflight knows each of these. It is slow to import, so the server never does.
CHECKED = "checkout switch restore reset merge rebase pull cherry-pick revert stash worktree"
_SIGNED = "commit tag merge rebase cherry-pick revert am"
_MAX_REFUSAL_BYTES = 2000
_UNSIGNED = (
    "Your git signs commits or tags, but the sandbox has no signing key, so any that this command "
    "made are unsigned. No setting opens the key: tell the user, who can sign them afterwards."
)
_WITHHELD_ALIAS = (
    "The sandbox withholds the user's git aliases that begin with `!`, since such a script may "
    "hold a token. Write out the commands instead."
)
_MARKS = {"git_unsigned": _UNSIGNED, "git_alias_withheld": _WITHHELD_ALIAS}
# Any word can match, which at worst costs a needless check. All else pays only for starting sh.
_SCRIPT = """#!/bin/sh
for word do case $word in {signed}) : > {marks}/git_unsigned; break;; esac; done
case $1 in {withheld}) : > {marks}/git_alias_withheld;; esac
for word do case $word in {checked}) {check} "$@" < /dev/null || exit; break;; esac; done
exec {git} "$@"
"""


class GitWrapper:
    def __init__(self, git: str, folder: str, marks: str, user: UserSettings) -> None:
        """Commands can read `folder`, and leave word for the server in `marks`."""
        self._git = git
        self._bin = f"{folder}/bin"
        self._facts_file = f"{folder}/facts.json"
        self._marks = marks
        self._aliases = user.aliases
        self._facts: dict[str, object] = {}
        os.makedirs(self._bin)
        source = read_config(f"{os.path.dirname(__file__)}/preflight.py")
        replace_file(f"{folder}/preflight.py", source)
        check = (INTERPRETER, "-I", "-S", "-X", "utf8", f"{folder}/preflight.py", self._facts_file)
        script = _SCRIPT.format(
            signed=_pattern(_SIGNED if user.signs else "", user.aliases),
            withheld=_pattern(" ".join(sorted(user.withheld_aliases)), {}),
            checked=_pattern(CHECKED, user.aliases),
            marks=shlex.quote(marks),
            check=shlex.join(check),
            git=shlex.quote(git),
        )
        replace_file(f"{self._bin}/git", os.fsencode(script), 0o755)
        # The temp folder may be mounted so that nothing runs from it.
        self._can_run = os.access(f"{self._bin}/git", os.X_OK)

    def tell(self, root: str, protected: Sequence[str], writable: Sequence[str]) -> None:
        facts: dict[str, object] = {"root": root, "protected": protected, "writable": writable}
        if facts != self._facts:
            fixed = {"git": self._git, "marks": self._marks, "aliases": self._aliases}
            replace_file(self._facts_file, json.dumps(facts | fixed).encode())
            self._facts = facts

    def placed_before(self, spawn: Spawn, usual_path: str) -> Spawn:
        if not self._can_run:
            return spawn
        path = dict(spawn.variables).get("PATH", usual_path)
        return replace(
            spawn,
            program=f"{self._bin}/git" if spawn.program == self._git else spawn.program,
            variables=(*spawn.variables, ("PATH", f"{self._bin}:{path}")),
        )

    def take_notes(self) -> dict[str, str]:
        """A script may have thrown git's own message away."""
        notes = {}
        for entry in entries(self._marks):
            if entry.name in _MARKS:
                notes[entry.name] = _MARKS[entry.name]
            elif entry.name == "refused":
                text = read_config(entry.path, follow=False)[:_MAX_REFUSAL_BYTES]
                notes["git_refused"] = visible(text.decode(errors="replace"))
            with suppress(OSError):
                os.unlink(entry.path)
        return notes


def _pattern(subcommands: str, aliases: Mapping[str, str]) -> str:
    names = subcommands.split()
    names += [name for name, text in aliases.items() if text.partition(" ")[0] in names]
    return "|".join(map(shlex.quote, names)) or "--never"
