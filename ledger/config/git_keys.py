"""Which of git's settings are harmless: they run no program and name no file to read or write.

This is a list of what is allowed, since every release of git adds keys that run something.
"""

import re


def _keys(patterns: str) -> re.Pattern[str]:
    """`*` stands for a subsection, such as a branch's name, and `+` for any one name."""
    words = (word.replace(".", r"\.") for word in patterns.split())
    return re.compile("|".join(w.replace("*", ".*").replace("+", r"[\w-]+") for w in words), re.I)


# How a person likes git to behave.
_PREFERENCES = _keys(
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
_BOOKKEEPING = _keys(
    """branch.*.(merge|rebase|description|vscode-merge-base|gh-merge-base)
    remote.*.(fetch|push|tagopt|prune|skipdefaultupdate|gh-resolved)
    submodule.active submodule.*.(active|branch|ignore|shallow) extensions.worktreeconfig
    core.(repositoryformatversion|filemode|ignorecase|symlinks|precomposeunicode)
    core.(logallrefupdates|sparsecheckout|sparsecheckoutcone)
    lfs.(repositoryformatversion|*.access|*.locksverify)"""
)
# What `git init` and `git clone` write once. Changed later, these would redirect a repository.
_FOUNDING = _keys(
    """core.(bare|sharedrepository) receive.denynonfastforwards
    extensions.(objectformat|refstorage|partialclone|relativeworktrees)
    remote.*.(mirror|promisor|partialclonefilter)"""
)
_PLACES = _keys("remote.*.(url|pushurl) branch.*.(remote|pushremote) submodule.*.url")
_SUBMODULE_UPDATE = _keys("submodule.*.update")
# git hands `NAME::ADDRESS`, and any other scheme, to a program of that name.
_RUNS_A_HELPER = re.compile(r"-|[\w+.-]*::|(?!(https?|ssh|git|file)://)[\w+.-]+://")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


def is_preference(key: str) -> bool:
    return _PREFERENCES.fullmatch(key) is not None


def is_harmless(key: str, value: str | None, *, in_new_repository: bool = False) -> bool:
    text = value or ""
    if _CONTROL.search(key + text):
        return False
    if _PLACES.fullmatch(key):
        return not _RUNS_A_HELPER.match(text)
    if _SUBMODULE_UPDATE.fullmatch(key):
        return not text.startswith("!")
    if in_new_repository and _FOUNDING.fullmatch(key):
        return True
    return is_preference(key) or _BOOKKEEPING.fullmatch(key) is not None
