"""Refuses a git command that would stop halfway at a file that the sandbox keeps read-only.

git changes a work tree file by file, and does not go back when one fails. So this script runs
first, inside the sandbox, and asks git which files the command would change. It guards against a
mess, not against an attack: the mounts do that. It imports only the standard library.

Its arguments are a JSON file of facts, and then git's arguments.
"""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Callable

REFUSED = 1
MAX_NAMED_FILES = 5
_GLOBAL_VALUED = ("-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env")
_NAMES = ("--name-only", "-z", "--no-renames", "--no-relative", "--ignore-submodules")
_STRATEGY = "-s -X --strategy --strategy-option"
_UNDER_WAY = ("--abort", "--continue", "--skip", "--quit", "--edit-todo", "--show-current-patch")


class GitCommand:
    """One call of git, and the questions that can be asked of its repository."""

    def __init__(self, program: list[str], arguments: list[str], valued: str) -> None:
        """`valued` lists the options that take the next word as their value."""
        self._program = program
        self.options: dict[str, str] = {}
        self.operands: list[str] = []
        self.paths: list[str] = []
        words = iter(arguments)
        for word in words:
            if word == "--":
                self.paths = list(words)
            elif word == "-" or not word.startswith("-"):
                self.operands.append("@{-1}" if word == "-" else word)
            elif word.startswith("--"):
                name, _, value = word.partition("=")
                self.options[name] = next(words, "") if word in valued.split() else value
            else:
                for end, letter in enumerate(word[1:], 2):
                    self.options[f"-{letter}"] = ""
                    if f"-{letter}" in valued.split():
                        self.options[f"-{letter}"] = word[end:] or next(words, "")
                        break

    def has(self, *options: str) -> bool:
        return any(option in self.options for option in options)

    def ask(self, *arguments: str) -> str:
        done = subprocess.run([*self._program, *arguments], capture_output=True)
        return os.fsdecode(done.stdout).removesuffix("\n") if done.returncode == 0 else ""

    def names(self, *arguments: str) -> set[str]:
        return {name.lstrip("\n") for name in self.ask(*arguments).split("\0")} - {""}

    def differing(self, *arguments: str) -> set[str]:
        return self.names("diff", *_NAMES, *arguments)

    def commit(self, name: str) -> str:
        return self.ask("rev-parse", "--quiet", "--verify", f"{name}^{{commit}}")


def _checkout(git: GitCommand) -> set[str]:
    if git.has("-p", "--patch"):
        return set()
    first = git.operands[0] if git.operands else ""
    # A name that only a remote has becomes a new branch.
    remote = ("for-each-ref", "--count=1", "--format=%(objectname)", f"refs/remotes/*/{first}")
    target = first and (git.commit(first) or git.ask(*remote))
    if paths := [*git.operands[bool(target) :], *git.paths]:
        return git.differing("--diff-filter=a", *filter(None, [target]), "--", *paths)
    if git.has("-f", "--force", "--discard-changes"):
        return git.differing(target or "HEAD", "--")
    return git.differing("HEAD", target, "--") if target else set()


def _restore(git: GitCommand) -> set[str]:
    is_staged = git.has("-S", "--staged")
    if git.has("-p", "--patch") or (is_staged and not git.has("-W", "--worktree")):
        return set()
    source = git.options.get("-s") or git.options.get("--source") or ("HEAD" if is_staged else "")
    return git.differing(*filter(None, [source]), "--", *git.operands, *git.paths)


def _reset(git: GitCommand) -> set[str]:
    target = git.operands[0] if git.operands else "HEAD"
    if git.has("--hard"):
        return git.differing(target, "--")
    return git.differing("HEAD", target, "--") if git.has("--merge", "--keep") else set()


def _merged(git: GitCommand, other: str) -> set[str]:
    return git.differing(f"HEAD...{other}", "--") & git.differing("HEAD", other, "--")


def _merge(git: GitCommand) -> set[str]:
    return set().union(*(_merged(git, other) for other in git.operands or ["@{upstream}"]))


def _rebased(git: GitCommand, upstream: str, branch: str, onto: str) -> set[str]:
    is_rewrite = git.has("-i", "--interactive", "-f", "--force-rebase", "--onto", "-x", "--exec")
    if not is_rewrite and git.ask("rev-list", "--count", f"{branch}..{upstream}") == "0":
        return git.differing("HEAD", branch, "--")
    replayed = git.names("log", "--format=", *_NAMES, f"{upstream}..{branch}", "--")
    return git.differing("HEAD", onto, "--") | replayed


def _rebase(git: GitCommand) -> set[str]:
    upstream = git.operands[0] if git.operands else "@{upstream}"
    branch = git.operands[1] if git.operands[1:] else "HEAD"
    return _rebased(git, upstream, branch, git.options.get("--onto") or upstream)


def _pull(git: GitCommand) -> set[str]:
    """What comes in is known only after a fetch. This one moves no ref, so the pull still tells."""
    branch = git.ask("symbolic-ref", "--quiet", "HEAD") or "HEAD"
    shown = "--format=%(upstream:remotename) %(upstream:remoteref)"
    upstream = git.ask("for-each-ref", shown, branch).split()
    source = [*git.operands, *upstream[len(git.operands) :]]
    if len(source) < 2 or git.has("--dry-run"):
        return set()
    quietly = ("--quiet", "--refmap=", "--no-tags", "--no-recurse-submodules", "--no-auto-gc")
    git.ask("fetch", *quietly, source[0], source[1].partition(":")[0])
    usual = git.ask("config", "pull.rebase") not in ("", "false") and not git.has("--no-rebase")
    if git.options.get("--rebase") != "false" and (usual or git.has("-r", "--rebase")):
        return _rebased(git, "FETCH_HEAD", "HEAD", "FETCH_HEAD")
    return _merged(git, "FETCH_HEAD")


def _replay(git: GitCommand) -> set[str]:
    if not git.operands:
        return set()
    parents = ("-m", "--first-parent") if git.has("-m", "--mainline") else ()
    return git.names("log", "--no-walk", "--format=", *parents, *_NAMES, *git.operands, "--")


def _stash(git: GitCommand) -> set[str]:
    action, *rest = git.operands or ["push"]
    if action in ("pop", "apply", "branch"):
        which = rest[action == "branch" :]
        return git.names("stash", "show", "--include-untracked", *_NAMES, *which)
    if action not in ("push", "save") or git.has("-p", "--patch"):
        return set()
    paths = [*(rest if action == "push" else ()), *git.paths] or [":/"]
    names = git.differing("--cached" if git.has("-S", "--staged") else "HEAD", "--", *paths)
    if git.has("-u", "--include-untracked", "-a", "--all"):
        ignoring = () if git.has("-a", "--all") else ("--exclude-standard",)
        names |= git.names("ls-files", "-z", "--others", "--full-name", *ignoring, "--", *paths)
    return names


def _worktree(git: GitCommand) -> set[str]:
    """git would unregister a worktree even though it could not delete or move it."""
    if git.operands[:1] not in (["remove"], ["move"]) or len(git.operands) < 2:
        return set()
    named = git.operands[1].rstrip("/")
    here = git.ask("rev-parse", "--show-toplevel") + "/" + git.ask("rev-parse", "--show-prefix")
    lines = git.ask("worktree", "list", "--porcelain").splitlines()
    trees = [line.removeprefix("worktree ") for line in lines if line.startswith("worktree ")]
    full = os.path.realpath(os.path.join(here, named))
    meant = (tree for tree in trees if tree == full or tree.endswith(f"/{named}"))
    return {tree for tree in meant if os.path.exists(tree) and not _is_in_private_tmp(tree)}


def _is_in_private_tmp(tree: str) -> bool:
    """The sandbox's /tmp is $TMPDIR under another name, but can also show the user's folders."""
    stored = os.environ.get("TMPDIR", "") + tree.removeprefix("/tmp")
    try:
        return stored != tree and os.path.samefile(f"{tree}/.git", f"{stored}/.git")
    except OSError:
        return False


# By subcommand: what it would change, relative to the top, and its options that take a value.
CHANGES: dict[str, tuple[Callable[[GitCommand], set[str]], str]] = {
    "checkout": (_checkout, "-b -B --orphan"),
    "switch": (_checkout, "-c -C --create --force-create --orphan"),
    "restore": (_restore, "-s --source"),
    "reset": (_reset, ""),
    "merge": (_merge, f"-m -F --message --file {_STRATEGY}"),
    "rebase": (_rebase, f"--onto -x --exec {_STRATEGY}"),
    "pull": (_pull, f"--depth {_STRATEGY}"),
    "cherry-pick": (_replay, "-m --mainline -X --strategy --strategy-option"),
    "revert": (_replay, "-m --mainline -X --strategy --strategy-option"),
    "stash": (_stash, "-m --message"),
    "worktree": (_worktree, ""),
}


def _within(path: str, folders: list[str]) -> bool:
    return any(f"{path}/".startswith(f"{folder}/") for folder in folders)


def _refusal(name: str, top: str, protected: list[str], outside: list[str]) -> str:
    paths = sorted(protected or outside)
    shown = [os.path.relpath(path, top) for path in paths[:MAX_NAMED_FILES]]
    more = f" and {len(paths) - len(shown)} more" if len(paths) > len(shown) else ""
    cause = (
        "The sandbox protects that, since a host or git would run it unasked. Ask the user to run "
        "this command"
        if protected
        else "That is outside the workspace. Ask the user to run this command, or to add the "
        "folder to `writable` in policy.toml"
    )
    if name in ("stash", "restore"):
        spared = shlex.join(f":/!{path}" for path in shown) if protected else ""
        cause += f", or give it the paths that you mean, as in `-- {f'. {spared}'.strip()}`"
    return f"`git {name}` changed nothing, as it would change {', '.join(shown)}{more}. {cause}."


def main(facts_file: str, *arguments: str) -> int:
    with open(facts_file, "rb") as file:
        facts = json.load(file)
    start = 0
    while start < len(arguments) and arguments[start].startswith("-"):
        start += 2 if arguments[start] in _GLOBAL_VALUED else 1
    name, *rest = arguments[start:] or [""]
    if name not in CHANGES and name in facts["aliases"]:
        alias: str = facts["aliases"][name]
        name, *rest = alias.split() + rest
    if name not in CHANGES:
        return 0
    changes, valued = CHANGES[name]
    git = GitCommand([facts["git"], *arguments[:start]], rest, valued)
    if git.has("-h", "--help", *_UNDER_WAY):
        return 0
    names = changes(git)
    if git.has("--autostash"):
        names |= git.differing("HEAD", "--")
    if not names or not (top := git.ask("rev-parse", "--show-toplevel")):
        return 0
    paths = [os.path.join(top, name) for name in names]
    protected = [path for path in paths if _within(path, facts["protected"])]
    # A repository that has nothing to do with the workspace, such as one in /tmp, is not our care.
    is_ours = _within(top, [facts["root"]])
    outside = [path for path in paths if is_ours and not _within(path, facts["writable"])]
    if not protected and not outside:
        return 0
    refusal = _refusal(name, top, protected, outside)
    print(f"term-mcp: {refusal}", file=sys.stderr)
    with open(f"{facts['marks']}/refused", "w", errors="replace") as mark:
        mark.write(refusal)
    return REFUSED


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
