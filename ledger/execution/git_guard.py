"""A repository's configuration can name programs. A git read runs none of them."""

import os
from pathlib import Path

from ledger.config.boundary import git_folders, nearest_root
from ledger.policy.paths import Paths
from ledger.policy.programs.rule import Argv, GitCall, names
from ledger.sandbox.spawn import Redirect, Runner, Spawn
from ledger.shell.ast import Refused, quoted

VARIABLES = (
    ("GIT_OPTIONAL_LOCKS", "0"),
    # A partial clone would fetch what it lacks, through a program of the repository's choosing.
    ("GIT_NO_LAZY_FETCH", "1"),
    ("GIT_ALLOW_PROTOCOL", "none"),
)
# Filters have names of the repository's choosing, so git must be asked for them.
PROBE = ("config", "-z", "--get-regexp", r"^(filter\.|core\.worktree$|blame\.ignorerevsfile$)")
FILTER_PARTS = ("clean", "smudge", "process", "required")
_PROBED_WORDS = (b"filter", b"worktree", b"blame", b"include")
_MAX_PROBED_BYTES = 1 << 20
_MAX_PLAIN_CONFIG_BYTES = 1 << 16
READS_WORK_TREE = names(
    "status diff diff-index diff-files blame ls-files grep check-ignore check-attr"
)
SETTINGS = (
    "core.fsmonitor=",
    "core.hooksPath=/dev/null",
    "diff.submodule=short",
    "log.diffMerges=separate",
    "log.showSignature=false",
    "status.submoduleSummary=false",
    "submodule.recurse=false",
    *(f"gpg.{kind}program=false" for kind in ("", "openpgp.", "x509.", "ssh.")),
)
_NO_DRIVERS = ("--no-ext-diff", "--no-textconv")
# To see into a submodule, git would run there, under a configuration that we have not seen.
_NO_SUBMODULES = "--ignore-submodules=dirty"
STASH_OPTIONS = ("-u", "--include-untracked", "--only-untracked")
OPTIONS = {
    "status": (_NO_SUBMODULES,),
    "blame": ("--no-textconv",),
    # An included file can be any file on the machine.
    "config": ("--no-includes",),
    **dict.fromkeys(("diff", "diff-index", "diff-files"), (*_NO_DRIVERS, _NO_SUBMODULES)),
    **dict.fromkeys(("log", "show", "diff-tree", "reflog", "stash"), _NO_DRIVERS),
}
# By a server's private HOME and its git: what `PROBE` prints where the repository adds nothing.
_usual_answers: dict[tuple[str, str], bytes] = {}


async def probe(runner: Runner, program: str, start: Argv, cwd: str, home: str | None) -> bytes:
    """`start` comes before the subcommand. Given `home`, the usual answer is kept, for speed."""
    key = (home or "", program)
    is_usual = home and len(start) == 1 and _adds_nothing_to_probe(cwd)
    if is_usual and key in _usual_answers:
        return _usual_answers[key]
    quiet = (Redirect(0, "read", "/dev/null"), Redirect(2, "append", "/dev/null"))
    spawn = Spawn(program=program, argv=(*start, *PROBE), cwd=cwd, redirects=quiet)
    end = await runner.pipeline([spawn], capture_bytes=_MAX_PROBED_BYTES)
    # 1 is no match. 128 is a fault, which the real call will meet and report.
    is_whole = end.exit_codes[0] in (0, 1, 128) and len(end.captured) < _MAX_PROBED_BYTES
    if not (is_whole or runner.stopped):
        raise Refused("project_code", "git could not list its configuration. Try again.")
    if is_usual and end.exit_codes[0] in (0, 1):
        _usual_answers[key] = end.captured
    return end.captured


def _adds_nothing_to_probe(workspace: str) -> bool:
    """Whether `PROBE`, run at the workspace's top, would print only the system's and our settings.

    git's section and key names cannot be escaped or split, so a search for them is enough.
    """
    # These would make git read another file instead of this one, or beside it.
    elsewhere = ("HEAD", ".git/commondir", ".git/config.worktree")
    if any(os.access(f"{workspace}/{name}", os.F_OK) for name in elsewhere):
        return False
    try:
        descriptor = os.open(f"{workspace}/.git/config", os.O_RDONLY | os.O_NONBLOCK)
        try:
            text = os.read(descriptor, _MAX_PLAIN_CONFIG_BYTES).lower()
        finally:
            os.close(descriptor)
    except OSError:
        return False
    is_whole = 0 < len(text) < _MAX_PLAIN_CONFIG_BYTES
    return is_whole and not any(word in text for word in _PROBED_WORDS)


def harmless(
    argv: Argv, call: GitCall, folder: str, probed: bytes, paths: Paths
) -> tuple[Argv, tuple[tuple[str, str], ...]]:
    """The argv and variables to run, given what `PROBE` printed in `folder`."""
    settings = [] if call.subcommand == "config" else list(SETTINGS)
    options = list(OPTIONS.get(call.subcommand, ()))
    variables = list(VARIABLES)
    for entry in os.fsdecode(probed).split("\0"):
        key, _, value = entry.partition("\n")
        if key == "core.worktree":
            variables.append(("GIT_WORK_TREE", _top(folder)))
        elif key == "blame.ignorerevsfile" and call.subcommand == "blame":
            real = paths.resolve(_top(folder), value)
            if not paths.may_read(real) or paths.is_secret(real) or value.startswith(("~", "%")):
                options.append("--no-ignore-revs-file")
        elif key.startswith("filter."):
            if "=" in key:
                raise Refused(
                    "project_code",
                    f"The git setting {quoted(key)} cannot be switched off for a read. Ask the "
                    "operator to remove it from git's configuration.",
                )
            name = key.rpartition(".")[0]
            settings += (f"{name}.{part}=" for part in FILTER_PARTS)
    index = call.subcommand_index
    named, rest = argv[index : index + 1], argv[index + 1 :]
    if call.subcommand == "config" and rest[:1] in (("get",), ("list",)):
        named, rest = (*named, rest[0]), rest[1:]
    elif call.subcommand in ("stash", "reflog"):
        has_action = rest[:1] in (("list",), ("show",), ("exists",))
        named, rest = (*named, rest[0] if has_action else "show"), rest[has_action:]
        for_diff = [word for word in rest if word.startswith("-") and word not in STASH_OPTIONS]
        if named == ("stash", "show") and not for_diff:
            # Any option of diff's, ours included, changes its default to a patch.
            options.append("--stat")
    overrides = (word for setting in dict.fromkeys(settings) for word in ("-c", setting))
    return (*argv[:index], "--no-pager", *overrides, *named, *options, *rest), tuple(variables)


def copy_index(folder: str, scratch: str) -> str | None:
    """`git diff` always rewrites a stale index, so without a sandbox it gets a copy."""
    import shutil

    copy = f"{scratch}/index-{os.urandom(6).hex()}"
    for git_folder in git_folders(Path(folder))[:1]:
        if os.path.isfile(git_folder / "index"):
            # git compares the index's own time with each file's.
            return shutil.copy2(git_folder / "index", copy)
    return None


def _top(folder: str) -> str:
    start = Path(folder)
    return str(nearest_root(start) or start)
