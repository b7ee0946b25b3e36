"""Which of git's settings are harmless: they run no program and name no file to read or write.

This is a list of what is allowed, since every release of git adds keys that run something.
"""

import re
from functools import cached_property


class _KeySet:
    """`*` stands for a subsection, such as a branch's name, and `+` for any one name."""

    def __init__(self, patterns: str) -> None:
        self._patterns = patterns

    def __contains__(self, key: str) -> bool:
        return self._compiled.fullmatch(key.lower()) is not None

    @cached_property
    def _compiled(self) -> re.Pattern[str]:
        """Compiling every set would take a tenth of a short command's time."""
        words = (word.replace(".", r"\.") for word in self._patterns.split())
        return re.compile("|".join(w.replace("*", ".*").replace("+", r"[\w-]+") for w in words))


# How a person likes git to behave.
_PREFERENCES = _KeySet(
    """(user|author|committer).(name|email) user.useconfigonly init.defaultbranch
    advice.+ color.* column.+ i18n.+ rerere.+ status.+ grep.+ feature.+ index.+ apply.+
    core.(autocrlf|eol|safecrlf|quotepath|abbrev|whitespace|commentchar|longpaths|untrackedcache)
    branch.(sort|autosetupmerge|autosetuprebase) checkout.(defaultremote|guess) tag.sort
    commit.(cleanup|verbose|status) pull.(rebase|ff|autostash) remote.pushdefault
    push.(default|autosetupremote|followtags|useforceifincludes) fetch.(prune|prunetags|all)
    merge.(ff|conflictstyle|log|stat|renames|renamelimit|autostash) submodule.recurse
    rebase.(autostash|autosquash|updaterefs|stat|forkpoint|rebasemerges|abbreviatecommands)
    diff.(algorithm|renames|renamelimit|context|noprefix|mnemonicprefix|colormoved|relative)
    log.(date|decorate|follow|abbrevcommit|mailmap) format.(pretty|signoff) pretty.+
    blame.(date|showemail) stash.+ gc.auto versionsort.suffix"""
)
# What git itself notes about a repository as it works.
_BOOKKEEPING = _KeySet(
    """branch.*.(merge|rebase|description|vscode-merge-base|gh-merge-base)
    remote.*.(fetch|push|tagopt|prune|skipdefaultupdate|gh-resolved)
    submodule.active submodule.*.(active|branch|ignore|shallow) extensions.worktreeconfig
    core.(repositoryformatversion|filemode|ignorecase|symlinks|precomposeunicode)
    core.(logallrefupdates|sparsecheckout|sparsecheckoutcone)
    lfs.(repositoryformatversion|*.access|*.locksverify)"""
)
# What `git init` and `git clone` write once. Changed later, these would redirect a repository.
_FOUNDING = _KeySet(
    """core.(bare|sharedrepository) receive.denynonfastforwards
    extensions.(objectformat|refstorage|partialclone|relativeworktrees)
    remote.*.(mirror|promisor|partialclonefilter)"""
)
_PLACES = _KeySet("remote.*.(url|pushurl) branch.*.(remote|pushremote) submodule.*.url")
_SUBMODULE_UPDATE = _KeySet("submodule.*.update")
# git hands `NAME::ADDRESS`, and any other scheme, to a program of that name.
_RUNS_A_HELPER = re.compile(r"-|[\w+.-]*::|(?!(https?|ssh|git|file)://)[\w+.-]+://")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


def is_preference(key: str) -> bool:
    return key in _PREFERENCES


def is_harmless(key: str, value: str | None, *, in_new_repository: bool = False) -> bool:
    text = value or ""
    if _CONTROL.search(key + text):
        return False
    if key in _PLACES:
        return not _RUNS_A_HELPER.match(text)
    if key in _SUBMODULE_UPDATE:
        return not text.startswith("!")
    if in_new_repository and key in _FOUNDING:
        return True
    return is_preference(key) or key in _BOOKKEEPING
