"""The forms of tar, unzip and the compressors that only list or print."""

import os
import re
from collections.abc import Sequence

from ledger.policy.programs.options import Parsed
from ledger.policy.programs.rule import Effects, Rule, guesses
from ledger.shell.words import is_pattern

_TAR_WHY = "only listing a local archive is a read, as in `tar -tf FILE`"
_UNZIP_WHY = "only `unzip -l FILE`, -p, -t and -v are reads, with the file's name written out"
_COMPRESSOR_WHY = "only -c, -l and -t are reads, with the options before the files"
# Where the named file is absent, these programs try it with an ending.
_ZIP_ENDINGS = (".zip", ".ZIP")
_GZIP_ENDINGS = (".gz", ".z", "-z", ".Z")
_OLD_STYLE_LISTING = re.compile(r"(?=.*t)[tvzjJ]*f[tvzjJ]*")


def _not_a_read(effects: Effects, parsed: Parsed, why: str) -> None:
    effects.kind, effects.rule, effects.why = "project", "project", why
    effects.paths = guesses(("", *parsed.arguments), "guess")


def _has_late_options(parsed: Parsed) -> bool:
    # To unzip, `--` cancels the option that follows.
    return parsed.before_dashes is not None or any(w.startswith("-") for w in parsed.operands)


def _add_completed(
    effects: Effects, files: Sequence[str], endings: Sequence[str], cwd: str
) -> None:
    completed = (file + ending for file in files for ending in endings)
    effects.paths += [(f, "read") for f in completed if os.path.lexists(os.path.join(cwd, f))]


def _tar(effects: Effects, parsed: Parsed, cwd: str) -> None:
    first = "".join(parsed.arguments[:1])
    lists = parsed.has("-t", "--list")
    if not first.startswith("-"):
        lists = bool(_OLD_STYLE_LISTING.fullmatch(first)) and not parsed.options
        effects.paths += [(archive, "read") for archive in parsed.arguments[1:2]]
    # tar reaches `host:file` through a remote shell.
    if not lists or any(":" in archive for archive, _ in effects.paths):
        _not_a_read(effects, parsed, _TAR_WHY)


def _unzip(effects: Effects, parsed: Parsed, cwd: str) -> None:
    archives = parsed.operands[:1]
    # unzip expands a pattern in the archive's name itself.
    is_unclear = _has_late_options(parsed) or any(is_pattern(a) or "\\" in a for a in archives)
    if is_unclear or not parsed.has("-l", "-p", "-t", "-v"):
        _not_a_read(effects, parsed, _UNZIP_WHY)
    else:
        effects.paths += [(archive, "read") for archive in archives]
        _add_completed(effects, archives, _ZIP_ENDINGS, cwd)


def _printer(effects: Effects, parsed: Parsed, cwd: str) -> None:
    _add_completed(effects, parsed.operands, _GZIP_ENDINGS, cwd)


def _compressor(effects: Effects, parsed: Parsed, cwd: str) -> None:
    # In `xz -l -d`, the last one wins.
    inspects = parsed.has("-l", "-t", "--list", "--test") and not parsed.has("-d", "--decompress")
    if _has_late_options(parsed) or not (inspects or parsed.has("-c", "--stdout")):
        _not_a_read(effects, parsed, _COMPRESSOR_WHY)
    else:
        _printer(effects, parsed, cwd)


ARCHIVES = (
    Rule(
        id="read.tar",
        needs_guard=True,
        programs="tar",
        options="-t -v -z -j -J -f< --list --verbose --gzip --bzip2 --xz --file< --wildcards",
        operands=None,
        refine=_tar,
        why=_TAR_WHY,
        match=("tar -tzvf a.tgz", "tar tf a.tar src", "tar --list --file=a.tar", "tar -tz"),
        no_match=(
            *("tar -xf a.tar", "tar xf a.tar -t", "tar -tf host:a", "tar tf host:a", "tar -ft"),
            *("tar -tf a -I sh", "tar tf ../a", "tar -tf a --index-file=b", "tar tfI a sh"),
        ),
    ),
    Rule(
        id="read.unzip",
        needs_guard=True,
        programs="unzip",
        options="-l -p -t -v -q",
        stops_at_operand=True,
        operands=None,
        refine=_unzip,
        why=_UNZIP_WHY,
        match=("unzip -l a.zip", "unzip -qp a.zip '*/METADATA'"),
        no_match=(
            *("unzip a.zip", "unzip a.zip b -l", "unzip -l --l a.zip", "unzip -l -- -l a.zip"),
            *("unzip -l ../a.zip", "unzip -p '*.zip'", "unzip -lT a.zip"),
        ),
    ),
    Rule(
        id="read.zcat",
        programs="zcat gzcat bzcat xzcat",
        options="-f -q",
        refine=_printer,
        match=("zcat a.gz b.gz", "xzcat a.xz"),
        no_match=("zcat -f .env", "zcat -r .", "xzcat --files=a", "zcat ../a.gz"),
    ),
    Rule(
        id="read.compressor",
        needs_guard=True,
        programs="gzip gunzip bzip2 bunzip2 xz unxz",
        options="-c -d -l -t -k -q -v --stdout --decompress --list --test --keep",
        stops_at_operand=True,
        refine=_compressor,
        why=_COMPRESSOR_WHY,
        match=("gzip -dc a.gz", "gunzip -c a.gz", "gzip -c a", "xz -l a.xz", "bzip2 -t a.bz2"),
        no_match=("gzip a", "gunzip a.gz", "xz -l -d a.xz", "gzip -c a -r", "gzip -c .env"),
    ),
)
