"""Small scripts that stand first on the PATH of a read in bash, in the place of a program.

Policy cannot see an argument that bash, xargs or find computes. A guard sees it, refuses whatever
the program's rule does not list as a harmless option, and then becomes the real program. Guards lie
in the read sandbox's HOME, which no command can write.
"""

import os
import shlex
from pathlib import Path

from ledger.errors import Problem
from ledger.execution import git_guard
from ledger.files import atomic_file
from ledger.policy.classify import RULES
from ledger.policy.line import STARTED_BY_FIND
from ledger.policy.programs.find import STARTS_PROGRAM
from ledger.policy.programs.git import GIT_READS
from ledger.policy.programs.options import table
from ledger.policy.programs.rule import Rule

_START = """#!/bin/sh
refuse() {
  printf 'term-mcp: %s: a read may not be given `%s` as a computed argument. %s\\n' \\
    "${0##*/}" "$1" 'Write it out in the command, or put ./ before a name.' >&2
  exit 126
}
"""
# It peels flags off a bundle such as -nve, and passes over each option's value.
_CHECK = """check() {{ skip=0; operands=0; left=$#; for word do
  left=$((left - 1))
  case $word in --ext-*|--textc*) refuse "$word";; esac
  if [ $skip = 1 ]; then skip=0; continue; fi
  rest=$word
  while :; do case $rest in -[{letters}][!-]*) rest=-${{rest#-?}};; *) break;; esac; done
  case $rest in
    --) operands=$((operands + left)); break;;
    {valued}) skip=1;; {alone}) ;; -?*) refuse "$word";;
    *) operands=$((operands + 1));;
  esac
done; }}"""
_ONE_OPERAND = 'for word do :; done; [ $operands -le 1 ] || refuse "$word"'
# By rule: what would write a file although each option is harmless by itself.
_FURTHER_CHECKS = {
    "read.uniq": _ONE_OPERAND,
    # xxd bundles no options, and takes even an option after its input for the output's name.
    "read.xxd": f"""{_ONE_OPERAND}; case $operands$word in 1-?*) refuse "$word";; esac
for word do case $word in -[abeipu]?*) refuse "$word";; esac; done""",
    # To unzip, `--` cancels the option that follows.
    "read.unzip": 'for word do case $word in --) refuse "$word";; esac; done',
    # Of -l, -t and -d the last one wins, and only -c keeps -d from writing.
    "read.compressor": """unpacks=; prints=; for word do
  case $word in --decompress|-d*|-[!-]*d*) unpacks=$word;; esac
  case $word in --) break;; --stdout|-c*|-[!-]*c*) prints=1;; esac
done; [ -z "$unpacks" ] || [ "$prints" ] || refuse "$unpacks"
""",
}
_FIND = """before=; for word do
  case $before in {actions}) case $word in {programs}) ;; *) refuse "$before $word";; esac;; esac
  case $word in -delete|-fprint*|-fls) refuse "$word";; esac
  before=$word
done"""
# Lists are held as lines, since sh has no arrays. `git_guard.harmless` does this for plain lines.
_GIT = """set -f; IFS='
'; settings=; export {variables}
while :; do case ${{1-}} in
  -C) [ -z "$2" ] || cd -P -- "$2" 2>/dev/null || exec {git} -C "$2" version; shift;;
  -c) case $2 in *"$IFS"*) refuse "$2";; core.pager=*|pager.*) ;;
    color.*|core.quote[pP]ath=*|diff.renames=*|user.*) settings="$settings$IFS-c$IFS$2";;
    *) refuse "$2";; esac; shift;;
  -P|--no-pager|--no-optional-locks) ;;
  --literal-pathspecs) settings="$settings$IFS$1";;
  --version|'') exec {git} version;;
  *) break;;
esac; shift; done
name=$1; action=; shift
case $name in *.*) refuse "$name";; esac
case $name.${{1-}} in
  {with_action}) action=$1; shift;;
  reflog.*) action=show;;
  remote.*|submodule.*) for word do case $word in -v|--verbose) ;; *) refuse "$word";; esac; done;;
esac
case $name${{action:+.$action}} in
{subcommands}
  *) refuse "$name";;
esac
check "$@"
case $name in {options} *) options=;; esac
case $name.${{1-}} in config.get|config.list) action=$1; shift;; esac
case $name.$action in stash.show)
  stat=--stat; for word do case $word in {stash_options}) ;; -*) stat=;; esac; done
  options="$options$IFS$stat";;
esac
[ "$PWD" = "${{TERM_MCP_NO_FILTERS-}}" ] || case "$name $*" in ls-files*-*m*|{reads_work_tree})
  for key in $({git} config --name-only --get-regexp '^filter\\.' 2>/dev/null); do
    case $key in *=*) refuse "$key";; esac
    for part in {filter_parts}; do settings="$settings$IFS-c$IFS${{key%.*}}.$part="; done
  done;;
esac
[ "$name" = config ] || settings="$settings$IFS"{settings}
exec {git} --no-pager $settings "$name" $action $options "$@"
"""


def install_guard(home: str, name: str, program: str) -> str:
    """The folder, to put on PATH, that holds the guard of one program and nothing else."""
    path = f"{home}/.guards/{name}/{name}"
    if not os.access(path, os.X_OK):
        try:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            with atomic_file(Path(path)) as file:
                file.write(os.fsencode(_START + _script(name, shlex.quote(program))))
                os.fchmod(file.fileno(), 0o500)
        except OSError as error:
            raise Problem(f"Cannot write {path}: {error.strerror}. Nothing ran.") from error
        # Bash would pass over a guard that it cannot run, and start the real program.
        if not os.access(path, os.X_OK):
            raise Problem(f"No program can run from {home}, so nothing ran. Set another TMPDIR.")
    return os.path.dirname(path)


def _script(name: str, program: str) -> str:
    if name == "git":
        return _git_script(program)
    if name == "bash":
        return f'exec {program} --noprofile "$@"\n'
    if name == "find":
        check = _FIND.format(actions="|".join(STARTS_PROGRAM), programs="|".join(STARTED_BY_FIND))
    else:
        rule = RULES[name]
        check = "\n".join((_check(rule), 'check "$@"', _FURTHER_CHECKS.get(rule.id, "")))
    # A computed script could hold sed's `e`, `r` or `w`, which this option turns into errors.
    return f'{check}\nexec {program}{" --sandbox" * (name == "sed")} "$@"\n'


def _check(rule: Rule) -> str:
    letters = ""
    valued: list[str] = []
    alone: list[str] = []
    for option, takes in table(rule.options).items():
        if option in rule.writes.split():
            continue
        if option == "-#":
            option, letters = "-[0-9]", letters + "0-9"
        elif not takes and len(option) == 2:
            letters += option[1]
        (alone if takes in ("", "?") else valued).append(option)
        if takes:
            alone.append(option + ("=*" if option.startswith("--") else "?*"))
    return _CHECK.format(letters=letters, valued="|".join(valued or ["--"]), alone="|".join(alone))


def _git_script(git: str) -> str:
    cases = [f"{'|'.join(rule.programs.split())}) {_check(rule)};;" for rule in GIT_READS]
    return _GIT.format(
        git=git,
        variables=" ".join(f"{name}={value}" for name, value in git_guard.VARIABLES),
        with_action="|".join(n for rule in GIT_READS for n in rule.programs.split() if "." in n),
        subcommands="\n".join(cases),
        stash_options="|".join(git_guard.STASH_OPTIONS),
        reads_work_tree="|".join(f"'{n} '*" for n in git_guard.READS_WORK_TREE - {"ls-files"}),
        filter_parts=" ".join(git_guard.FILTER_PARTS),
        settings=_lines(tuple(word for one in git_guard.SETTINGS for word in ("-c", one))),
        options="".join(f"{n}) options={_lines(o)};; " for n, o in git_guard.OPTIONS.items()),
    )


def _lines(words: tuple[str, ...]) -> str:
    return shlex.quote("\n".join(words))
