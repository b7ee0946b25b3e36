"""git's subcommands: which are reads, and with which options."""

import os
import re
from pathlib import Path

from ledger.config.boundary import git_folders
from ledger.config.git_config import read_config
from ledger.config.git_keys import is_harmless
from ledger.policy.paths import Access, protected
from ledger.policy.programs.options import Parsed, parse
from ledger.policy.programs.rule import (
    Argv,
    Effects,
    GitCall,
    Rule,
    guesses,
    names,
    project_code,
    unknown_option,
)
from ledger.shell.ast import UNKNOWN, Refused

_DIFF = """-p -u -s -U? -M? -C? -B? -D -R -a -b -w -W -z -r -t -S= -G= -I= --patch --no-patch --raw
--unified? --stat? --stat-width= --stat-count= --numstat --shortstat --dirstat? --summary
--compact-summary --patch-with-stat --name-only --name-status --color? --no-color --color-words?
--color-moved? --word-diff? --word-diff-regex= --no-renames --find-renames? --find-copies?
--find-copies-harder --check --full-index --binary --abbrev? --no-abbrev --diff-filter= --minimal
--patience --histogram --diff-algorithm= --pickaxe-all --pickaxe-regex --relative? --text --quiet
--ignore-space-at-eol --ignore-cr-at-eol --ignore-space-change --ignore-all-space --exit-code
--ignore-blank-lines --inter-hunk-context= --function-context --no-ext-diff --no-textconv
--no-prefix --src-prefix= --dst-prefix= --default-prefix --stat-name-width= --stat-graph-width=
--ws-error-highlight= --color-moved-ws= --no-color-moved --ignore-matching-lines= --line-prefix=
--indent-heuristic --no-indent-heuristic --irreversible-delete --break-rewrites? --no-relative
--ignore-submodules"""
_HISTORY = """-# -n= -i -E -F -P -g -m -c -L= --max-count= --skip= --since= --after= --until=
--before= --author= --committer= --grep= --all-match --invert-grep --regexp-ignore-case
--extended-regexp --fixed-strings --perl-regexp --merges --no-merges --first-parent --not --all
--branches? --tags? --remotes? --exclude= --cherry --cherry-pick --cherry-mark --left-right
--left-only --right-only --boundary --walk-reflogs --simplify-by-decoration --full-history
--simplify-merges --ancestry-path --date-order --author-date-order --topo-order --reverse
--no-walk? --pretty? --format? --oneline --abbrev-commit --no-abbrev-commit --date= --relative-date
--parents --children --graph --decorate? --no-decorate --source --follow --no-notes --count --cc
--max-parents? --min-parents? --root --no-commit-id --objects --no-show-signature --merge
--reflog --full-diff --use-mailmap --mailmap --no-mailmap --decorate-refs= --decorate-refs-exclude=
--notes? --glob= --encoding= --no-diff-merges --expand-tabs? --timestamp --show-pulls
--include-untracked --only-untracked"""
_REFS = """--contains? --no-contains? --merged? --no-merged? --points-at= --sort= --format=
--color? --no-color --column? --no-column -i --ignore-case"""
_LISTS = ("-l", "--list", "--contains", "--no-contains", "--merged", "--no-merged", "--points-at")
_GLOBAL = "-C= -c= -P --no-pager --no-optional-locks --literal-pathspecs --version"
_HARMLESS_SETTING = re.compile(
    r"(color\.[\w.]+|core\.quotepath|diff\.renames|user\.(name|email))=.*"
    r"|(core\.pager|pager\.\w+)=(cat|false|)",
    re.I,
)
_WRITES = names(
    """add am apply branch checkout cherry-pick clean commit gc init merge mv notes rebase reflog
    reset restore revert rm stash switch symbolic-ref tag update-index update-ref worktree"""
)
_NETWORK = frozenset(("clone", "fetch", "ls-remote", "pull", "push"))
_NETWORK_ACTIONS = {"remote": ("update", "show", "prune"), "submodule": ("update", "add")}
_PATHSPEC_MAGIC = re.compile(r"^(/+|\((?![^)]*exclude)[^)]*\))")
_CONFIG_READS = ("-l", "--list", "--get", "--get-all", "--get-regexp")
_CONFIG_WRITES = """--local --worktree --add --replace-all --unset --unset-all --all --append --bool
--int --type= -f> --file>"""
_LOCAL_SOURCE = re.compile(r"\.{0,2}/|\.\.?$|file://")
_REMOTE_SECTION = re.compile(r'\[remote "([^"\n]*)"\]([^\[]*)')
_REMOTE_ADDRESS = re.compile(r'^[ \t]*(?:push)?url[ \t]*=[ \t]*"?(.*)', re.M | re.I)


def _lists_refs(effects: Effects, parsed: Parsed, cwd: str) -> None:
    if parsed.operands and not parsed.has(*_LISTS):
        effects.kind, effects.why = "write", "a name makes a new ref. To look only, add --list"


def _line_ranges(effects: Effects, parsed: Parsed, cwd: str) -> None:
    """`-L 1,5:file` shows that file."""
    effects.paths += [(value.rpartition(":")[2], "read") for value in parsed.values("-L")]


def _one_operand(effects: Effects, parsed: Parsed, cwd: str) -> None:
    if len(parsed.operands) > 1 or UNKNOWN in "".join(parsed.operands):
        effects.kind, effects.why = "write", "a second or computed operand can move the ref"


def _reads_config(effects: Effects, parsed: Parsed, cwd: str) -> None:
    words = parsed.operands
    is_one_key = len(words) == 1 and "." in words[0] and UNKNOWN not in words[0]
    gets = is_one_key or words[:1] in (["get"], ["list"])
    if not (gets or parsed.has(*_CONFIG_READS)):
        # This is no read, so `_set_config` decides.
        effects.kind = "project"


def _set_config(arguments: list[str]) -> Effects:
    """The sandbox drops any other change, so policy says so first."""
    parsed = parse(arguments, _CONFIG_WRITES)
    words = parsed.operands
    key, *values = words[words[:1] in (["set"], ["unset"]) :] or [""]
    if parsed.unknown or not all(is_harmless(key, value) for value in values[:1] or [""]):
        raise _changes_config()
    return Effects("write", "git.write", parsed.paths)


def _change_remote(argv: Argv) -> Effects:
    words = [word for word in argv[1:] if not word.startswith("-")]
    if not all(is_harmless("remote.any.url", word) for word in words):
        raise _changes_config()
    asks_remote = {"add": ("-f", "--fetch"), "set-head": ("-a", "--auto")}.get(argv[1], ())
    if set(asks_remote) & set(argv):
        return Effects("network", "git.network", guesses(argv, "guess"))
    return Effects("write", "git.write", guesses(argv, "mention"))


def _changes_config() -> Refused:
    refusal = protected("git's configuration")
    instead = (
        "A command may change this repository's remotes, tracking, identity and preferences, but "
        "no setting that can run a program. For one command, use `git -c NAME=VALUE`."
    )
    return Refused(refusal.code, f"{refusal.reason} {instead}")


# `programs` holds subcommands here.
GIT_READS = (
    Rule(
        id="git.status",
        programs="status",
        options="""-s -b -z -u? --short --branch --long --porcelain? --untracked-files? --ignored?
        --show-stash --no-renames --renames --ahead-behind --no-ahead-behind --ignore-submodules""",
        operands="list",
        match=("git status -sb", "git -C src --no-pager status --porcelain=v2 -uall"),
        no_match=("git -C .. status", "git -c core.fsmonitor=x status", "git status --help"),
    ),
    Rule(
        id="git.diff",
        programs="diff diff-index diff-files",
        options=f"{_DIFF} --cached --staged --merge-base --no-index",
        match=("git diff --stat HEAD~2..HEAD -- a", "git diff --name-only --diff-filter=U"),
        no_match=("git diff --output=b", "git diff --ext-diff", "git diff /etc/passwd a"),
    ),
    Rule(
        id="git.log",
        programs="log show rev-list diff-tree reflog reflog.show stash.list stash.show",
        options=f"{_DIFF} {_HISTORY}",
        refine=_line_ranges,
        match=("git log --oneline -5", "git show HEAD:a", "git log -S /x -p", "git stash list"),
        no_match=("git log --outp=b", "git show HEAD:.env", "git reflog expire", "git stash"),
    ),
    Rule(
        id="git.shortlog",
        programs="shortlog",
        options="""-# -s -n -e -c --summary --numbered --email --all --no-merges --since= --until=
        --after= --before= --author= --format? --grep=""",
        match=("git shortlog -sn HEAD", "git shortlog --grep fix HEAD"),
        no_match=("git shortlog --output=b",),
    ),
    Rule(
        id="git.blame",
        programs="blame",
        options="""-L= -b -c -e -f -l -n -p -s -t -w -M? -C? --porcelain --line-porcelain --date=
        --show-email --show-name --show-number --abbrev? --root --since=""",
        match=("git blame -L 1,5 a",),
        no_match=("git blame --contents /etc/passwd a",),
    ),
    Rule(
        id="git.grep",
        programs="grep",
        options="""-# -a -c -e= -f< -h -H -i -I -l -L -n -o -p -q -v -w -z -A= -B= -C= -E -F -G -P
        -W -m= --cached --untracked --line-number --ignore-case --word-regexp --invert-match
        --count --name-only --files-with-matches --files-without-match --extended-regexp --heading
        --fixed-strings --perl-regexp --and --or --not --all-match --break --color? --no-color
        --full-name --max-depth= --only-matching --show-function --function-context --column
        -r --recursive --quiet --context= --after-context= --before-context= --max-count= --null
        --text --no-index --exclude-standard --basic-regexp --threads=""",
        pattern_options="-e -f",
        match=("git grep -n /api -- src",),
        no_match=("git grep -Osh x", "git grep --textconv x"),
    ),
    Rule(
        id="git.files",
        programs="ls-files ls-tree check-ignore check-attr",
        options="""-a -c -d -i -k -l -m -n -o -q -r -s -t -u -v -z -x= --cached --deleted --modified
        --others --ignored --stage --unmerged --exclude= --exclude-standard --directory --eol --all
        --error-unmatch --full-name --full-tree --name-only --long --abbrev? --verbose
        --no-index --no-empty-directory --non-matching""",
        operands=None,
        match=(
            "git ls-files -o --exclude-standard",
            "git ls-tree -r --name-only HEAD",
            "git check-ignore -v --no-index a",
        ),
        no_match=("git ls-files -X /etc/passwd",),
    ),
    Rule(
        id="git.objects",
        programs="cat-file",
        options="-p -t -s -e --batch-check",
        match=("git cat-file -p HEAD", "git cat-file --batch-check"),
        no_match=("git cat-file --filters HEAD:a",),
    ),
    Rule(
        id="git.names",
        programs="rev-parse merge-base describe name-rev show-ref for-each-ref count-objects "
        "cherry version worktree.list remote remote.get-url show-branch submodule submodule.status",
        options=f"""{_REFS} -a -d -q -v -H --abbrev? --abbrev-ref? --short? --verify --quiet --all
        --symbolic --symbolic-full-name --show-toplevel --show-prefix --show-cdup --git-dir --tags
        --git-common-dir --absolute-git-dir --is-inside-work-tree --is-bare-repository --heads
        --is-shallow-repository --is-ancestor --fork-point --always --long --exact-match --match=
        --first-parent --name-only --head --hash? --count= --porcelain --verbose --push
        --path-format= --is-inside-git-dir --show-superproject-working-tree""",
        operands=None,
        match=("git rev-parse --show-toplevel", "git describe --tags", "git remote -v"),
        no_match=("git remote -v add a b", "git remote update", "git worktree add b"),
    ),
    Rule(
        id="git.branch",
        programs="branch",
        options=f"""{_REFS} -a -r -v -l --all --remotes --verbose --list --show-current --abbrev?
        --no-abbrev""",
        operands=None,
        refine=_lists_refs,
        match=("git branch", "git branch -avv", "git branch --list 'a*'", "git branch --merged a"),
        no_match=("git branch x", "git branch -D x", "git branch --del x", "git branch -v x"),
    ),
    Rule(
        id="git.tag",
        programs="tag",
        options=f"{_REFS} -l -n? --list",
        operands=None,
        refine=_lists_refs,
        match=("git tag", "git tag -l 'v*'", "git tag --sort=-creatordate"),
        no_match=("git tag v1", "git tag -d v1"),
    ),
    Rule(
        id="git.symbolic-ref",
        programs="symbolic-ref",
        options="-q --quiet --short",
        operands=None,
        refine=_one_operand,
        match=("git symbolic-ref --short HEAD",),
        no_match=("git symbolic-ref HEAD refs/heads/x", "git symbolic-ref -d HEAD"),
    ),
    Rule(
        id="git.config",
        programs="config",
        options=f"{' '.join(_CONFIG_READS)} --local --global --show-origin --show-scope --bool -z "
        "-f< --file< --name-only",
        stops_at_operand=True,
        operands=None,
        refine=_reads_config,
        match=("git config user.name", "git config --get remote.origin.url", "git config -l"),
        no_match=("git config a.b c", "git config a.b --list", "git config --unset a.b"),
    ),
)
_BY_SUBCOMMAND = {name: rule for rule in GIT_READS for name in rule.programs.split()}
# For these, the first operand is an action, and only the listed ones are reads.
_WITH_ACTIONS = ("reflog", "stash", "worktree", "remote", "submodule")
_REFLOG_WRITES = ("expire", "delete", "drop", "write")


def read_git(argv: Argv, cwd: str) -> Effects:
    start = parse(argv[1:], _GLOBAL, stop_at_operand=True)
    if start.unknown:
        return unknown_option(argv, start.unknown)
    folder = os.path.join("", *start.values("-C"))
    subcommand, *arguments = start.operands or ["version"]
    effects = _read_subcommand(subcommand, arguments, os.path.join(cwd, folder))
    if effects.kind in ("write", "network"):
        effects.paths.append((".", "output"))
    if folder:
        inside = [(os.path.join(folder, text), access) for text, access in effects.paths]
        effects.paths = [(folder, "read"), *inside]
    if not all(map(_HARMLESS_SETTING.fullmatch, start.values("-c"))) and effects.kind != "network":
        effects.kind, effects.why = "project", "`git -c` can make git run any program"
    if start.operands and not start.has("--version"):
        effects.git = GitCall(folder, len(argv) - len(start.operands), subcommand)
    return effects


def _read_subcommand(subcommand: str, arguments: list[str], cwd: str) -> Effects:
    argv = (subcommand, *arguments)
    action = next((word for word in arguments if not word.startswith("-")), "")
    rule, rest = _BY_SUBCOMMAND.get(subcommand), arguments
    if subcommand in _WITH_ACTIONS and action:
        rule, rest = _BY_SUBCOMMAND.get(f"{subcommand}.{arguments[0]}"), arguments[1:]
        if subcommand == "reflog" and not rule and not set(arguments) & set(_REFLOG_WRITES):
            rule, rest = _BY_SUBCOMMAND["reflog"], arguments
    if rule and "." not in subcommand:
        effects = rule.read((subcommand, *rest), cwd)
        # Were we wrong about which options take a value, one of these could hide as a value.
        hidden = next((a for a in rest if re.match("--(ou|ext-|textc)", a)), "")
        if effects.kind != "project" and not hidden:
            # In `HEAD:.env`, `:/.env` and `:(top).env`, a path follows the colon.
            named = [text.rpartition(":")[2] for text, _ in effects.paths if ":" in text]
            effects.paths += [(_PATHSPEC_MAGIC.sub("", text), "read") for text in named]
            return effects
        if subcommand not in ("branch", "tag", "symbolic-ref", "config"):
            return unknown_option(argv, hidden) if hidden else effects
    if subcommand in _NETWORK and _stays_on_this_machine(subcommand, arguments, cwd):
        # It needs no network, but its options can name programs.
        return project_code(argv)
    if subcommand in _NETWORK or action in _NETWORK_ACTIONS.get(subcommand, ()):
        return Effects("network", "git.network", guesses(argv, "guess"))
    if subcommand == "config":
        return _set_config(arguments)
    if subcommand == "remote":
        return _change_remote(argv)
    runs = subcommand == "rebase" and any(re.match(r"--ex|-\w*x", word) for word in arguments)
    if subcommand not in _WRITES or runs or "--unsafe-paths" in arguments:
        return project_code(argv)
    return Effects("write", "git.write", _written_paths(argv))


def _stays_on_this_machine(subcommand: str, arguments: list[str], cwd: str) -> bool:
    """Whether the other repository is a folder. Were we wrong, the sandbox would deny the rest."""
    if subcommand == "clone":
        return bool(_LOCAL_SOURCE.match(_clone_source(arguments)))
    named = next((word for word in arguments if not word.startswith("-")), "")
    if _LOCAL_SOURCE.match(named):
        return True
    folders = git_folders(Path(cwd)) if UNKNOWN not in cwd else ()
    config = os.fsdecode(read_config(f"{folders[-1]}/config")) if folders else ""
    addresses = [
        address
        for name, section in _REMOTE_SECTION.findall(config)
        if named in ("", name)
        for address in _REMOTE_ADDRESS.findall(section)
    ]
    return bool(addresses) and all(map(_LOCAL_SOURCE.match, addresses))


def _clone_source(arguments: list[str]) -> str:
    """Empty if an option could hide it, or could fetch from elsewhere."""
    known = "-q -l -n -b= -o= --quiet --local --bare --mirror --no-checkout --branch= --depth="
    parsed = parse(arguments, known)
    return parsed.operands[0] if parsed.operands and not parsed.unknown else ""


def _written_paths(argv: Argv) -> list[tuple[str, Access]]:
    if argv[0] in ("add", "commit"):
        # These leave the named files as they are. A message is not a path.
        pairs = zip(("", *argv), argv, strict=False)
        words = [word for before, word in pairs if not re.fullmatch(r"-\w*m|--message", before)]
        return guesses([word for word in words if not re.match("-m|--message", word)], "mention")
    return guesses(argv, "guess")
