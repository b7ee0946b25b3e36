"""What a command line shows of its use of the network. The sandbox enforces; this only explains."""

import os
import re

from ledger.config.policy_file import may_name
from ledger.config.spellings import Argv, likely_spellings
from ledger.format.bodies import Stage

_LOOPBACK = re.compile(
    r"(?:--[\w-]+=)?(?:[\w+]+://)?(?:[^/@\s]*@)?"
    r"(?:localhost|127(?:\.[0-9]+){3}|0\.0\.0\.0|\[::1\]|::1)(?::[^/@]*)?(?:[/?]|$)",
    re.IGNORECASE,
)
_URL = re.compile(r"(?:--[\w-]+=)?[\w+]+://")
# Programs, and their subcommands that put something where it cannot be taken back.
_PUBLISHING = {
    "git": "push, send-email, lfs push, subtree push, svn dcommit",
    "hg": "push",
    "jj": "git push",
    "gh glab": "pr create, pr merge, pr comment, pr review, mr create, mr merge, issue create, "
    "issue comment, release create, release upload, release delete, repo create, repo delete, "
    "gist create",
    "npm pnpm yarn bun": "publish, unpublish, deprecate, dist-tag add, npm publish",
    "uv poetry pdm hatch flit maturin deno jsr lerna changeset vsce ovsx": "publish",
    "twine": "upload",
    "cargo": "publish, yank",
    "gem": "push, yank",
    "dotnet": "nuget push",
    "nuget helm": "push",
    "dart flutter": "pub publish",
    "mix": "hex.publish",
}
_SUBCOMMANDS = {
    program: [tuple(each.split()) for each in subcommands.split(",")]
    for programs, subcommands in _PUBLISHING.items()
    for program in programs.split()
}
# These take several goals in any order.
_BUILD_TOOLS = ("mvn", "mvnw", "gradle", "gradlew", "sbt")
_PUBLISHING_GOAL = re.compile(r"(?:.*:)?(?:deploy|perform|publish(?!.*Local)\w*)")


def stays_on_loopback(stage: Stage) -> bool:
    """Whether it may mean the loopback, and has no URL that leads elsewhere."""
    # A computed word is recorded as it was typed.
    words = [re.sub("['\"]", "", word) for word in stage.argv]
    elsewhere = [word for word in words if not _LOOPBACK.match(word)]
    # In `curl "$BASE/health"`, only bash knows the host.
    is_unknown = stage.rule == "network.client" and any(
        words[at].startswith("$") for at in stage.computed
    )
    return (is_unknown or len(elsewhere) < len(words)) and not any(map(_URL.match, elsewhere))


def publishes(stage: Stage) -> bool:
    argv = stage.argv
    name = os.path.basename(argv[0]) if argv else ""
    if name in _SUBCOMMANDS and stage.computed[:1] == (1,):
        return True
    return bool(argv) and any(map(_publishes, likely_spellings(argv)))


def _publishes(argv: Argv) -> bool:
    # npx takes a version after the name, as in `vsce@2`.
    name, arguments = os.path.basename(argv[0]).partition("@")[0], argv[1:]
    if name in _BUILD_TOOLS:
        return any(map(_PUBLISHING_GOAL.fullmatch, arguments))
    return any(may_name(subcommand, arguments) for subcommand in _SUBCOMMANDS.get(name, ()))
