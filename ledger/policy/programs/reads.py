"""The programs that can be reads. git and find have modules of their own."""

import itertools
import re

from ledger.policy.programs.awk import refine_awk
from ledger.policy.programs.options import IS_BSD, Parsed
from ledger.policy.programs.rule import Effects, Rule, guesses, names
from ledger.policy.programs.sed import refine_sed
from ledger.shell.ast import UNKNOWN

_FILE_TESTS = frozenset(f"-{letter}" for letter in "abcdefgGhkLNOprsSuwx")
_FILE_COMPARISONS = ("-nt", "-ot", "-ef")
_JQ_MODULES = re.compile(r"\A\s*(?:#.*|module.*|)(?:import|include)|modulemeta", re.S)
ABOUT_ITSELF = (("--version",), ("--help",))
# These answer before they load a file. cargo, go and the package managers let the project pick
# the program that answers.
SELF_DESCRIBING = names("bash make gcc g++ cc clang cmake perl ruby node python python3")


def _test(effects: Effects, parsed: Parsed, cwd: str) -> None:
    words = parsed.arguments
    for left, right in itertools.pairwise(words):
        if left in _FILE_TESTS or left in _FILE_COMPARISONS:
            effects.paths.append((right, "list"))
        if right in _FILE_COMPARISONS:
            effects.paths.append((left, "list"))


def _without_delimiter(effects: Effects, parsed: Parsed, cwd: str) -> None:
    """In `cut -d /`, the slash is no path; as a file, these programs could not read it."""
    effects.paths = [path for path in effects.paths if path[0] != "/"]


def _second_is_output(effects: Effects, parsed: Parsed, cwd: str) -> None:
    # A BSD program takes even an option after its input as the output's name.
    outputs = parsed.operands[1:]
    if parsed.operands and IS_BSD:
        outputs = list(parsed.arguments[parsed.arguments.index(parsed.operands[0]) + 1 :])
    if outputs := [name for name in outputs if name != "-"]:
        effects.kind, effects.why = "write", "its second operand is a file to write"
        effects.paths += [(name, "output") for name in outputs]


def _xxd(effects: Effects, parsed: Parsed, cwd: str) -> None:
    _second_is_output(effects, parsed, cwd)
    if any(re.match(r"-.\d*\D", word) for word in parsed.arguments):
        effects.kind, effects.why = "project", "xxd does not bundle options; write each alone"
        effects.paths = guesses(("xxd", *parsed.arguments), "guess")


def _diff(effects: Effects, parsed: Parsed, cwd: str) -> None:
    if not parsed.has("--no-dereference"):
        effects.follows = parsed.operands


def _date(effects: Effects, parsed: Parsed, cwd: str) -> None:
    if not all(operand.startswith(("+", UNKNOWN)) for operand in parsed.operands):
        effects.kind, effects.why = "never", "sets the clock. Start a format with +"


def _no_operands(effects: Effects, parsed: Parsed, cwd: str) -> None:
    if parsed.operands:
        effects.kind, effects.why = "never", "changes the machine. Give it no operand"


def _which(effects: Effects, parsed: Parsed, cwd: str) -> None:
    effects.paths = [(name, "mention") for name in parsed.operands if "/" in name]


def _strings(effects: Effects, parsed: Parsed, cwd: str) -> None:
    if any(argument.startswith("@") for argument in parsed.arguments):
        effects.kind, effects.why = "project", "`@file` gives it arguments that we do not see"


def _checksum(effects: Effects, parsed: Parsed, cwd: str) -> None:
    if any(argument.startswith("+") for argument in parsed.arguments):
        effects.kind, effects.why = "project", "shasum takes `+c` as an option; write ./+name"


def _rg(effects: Effects, parsed: Parsed, cwd: str) -> None:
    if parsed.has("--files"):
        # Only names are printed, so a glob may pick secret files.
        effects.paths = [(text, "list") for text in parsed.operands] + [
            (file, "read") for file in parsed.values("-f", "--file", "--ignore-file")
        ]


def _jq(effects: Effects, parsed: Parsed, cwd: str) -> None:
    effects.paths += [(file, "read") for file in parsed.values("--rawfile", "--slurpfile")]
    if any(map(_JQ_MODULES.search, parsed.operands)):
        effects.kind, effects.why = "project", "jq's modules come from files that we do not see"


READS = (
    Rule(
        id="read.text",
        programs="echo printf true false pwd basename dirname seq expr tr yes uname arch whoami "
        "id groups nproc printenv env uptime free locale numfmt getconf",
        any_option=True,
        operands=None,
        match=("echo /etc/passwd", "printf '%s\\n' ../a", "tr / _", "seq 1 3"),
        no_match=("./echo hi",),
    ),
    Rule(
        id="read.files",
        programs="cat head tac rev fold fmt expand unexpand od cmp",
        any_option=True,
        match=("cat -n a b", "head -20 a", "head --lines=5 -- -a", "od -An -c a"),
        no_match=("cat ../a", "head -n 1 .env"),
    ),
    Rule(
        id="read.columns",
        programs="cut paste nl column comm join pr",
        any_option=True,
        refine=_without_delimiter,
        match=("cut -d / -f 2 a", "nl -ba a", "paste -sd, -"),
        no_match=("cut -d / -f 2 /etc/passwd",),
    ),
    Rule(
        id="read.tail",
        programs="tail",
        any_option=True,
        options="-f -F --follow",
        waits="-f -F --follow",
        match=("tail -n +5 a", "tail -20 a"),
        no_match=("tail -f a", "tail -5f a", "tail --fol a"),
    ),
    Rule(
        id="read.wc",
        programs="wc",
        any_option=True,
        options="--files0-from",
        lists="--files0-from",
        match=("wc -l a b",),
        no_match=("wc --files0-from=a", "wc --files a"),
    ),
    Rule(
        id="read.checksum",
        programs="md5sum sha1sum sha224sum sha256sum sha384sum sha512sum b2sum shasum cksum sum",
        any_option=True,
        options="-c --check",
        lists="-c --check",
        refine=_checksum,
        match=("sha256sum a", "shasum -a 256 a"),
        no_match=("md5sum -c sums", "md5sum --ch sums", "shasum +c sums"),
    ),
    Rule(
        id="read.ls",
        programs="ls",
        any_option=True,
        operands="list",
        options="-L --dereference",
        follows="-L --dereference",
        match=("ls", "ls -lhtR src", "ls --color=never -d src/"),
        no_match=("ls /", "ls -I -I ..", "ls ~"),
    ),
    Rule(
        id="read.du",
        programs="du",
        any_option=True,
        operands="list",
        options="-L --dereference -X< --exclude-from< --files0-from",
        follows="-L --dereference",
        lists="--files0-from",
        match=("du -sh .", "du --max-depth=1"),
        no_match=("du -X/etc/passwd", "du --files0-from=a"),
    ),
    Rule(
        id="read.metadata",
        programs="stat readlink realpath df",
        any_option=True,
        operands="list",
        options="--relative-to< --relative-base<",
        match=("stat -c %s a", "readlink -f a", "df -h ."),
        no_match=("stat /etc/passwd",),
    ),
    Rule(
        id="read.test",
        programs="test [",
        any_option=True,
        operands=None,
        refine=_test,
        match=("test -f a", "[ /a = /b ]", "test -n /x"),
        no_match=("test -f /etc/passwd", "[ ../a -nt b ]"),
    ),
    Rule(
        id="read.which",
        programs="which",
        options="-a -s",
        refine=_which,
        match=("which python cargo",),
        no_match=("which /etc/passwd",),
    ),
    Rule(
        id="read.grep",
        programs="grep egrep fgrep",
        options="""-# -E -F -G -P -e= -f< -i -y -v -w -x -c -L -l -m= -o -q -s -b -H -h -n -T -Z
        -z -A= -B= -C= -a -I -r -R -U -V -d= -D= --extended-regexp --fixed-strings --basic-regexp
        --perl-regexp --regexp= --file< --ignore-case --no-ignore-case --invert-match
        --word-regexp --line-regexp --count --color? --colour? --files-without-match
        --files-with-matches --max-count= --only-matching --quiet --silent --no-messages
        --byte-offset --with-filename --no-filename --label= --line-number --initial-tab --null
        --null-data --after-context= --before-context= --context? --group-separator=
        --no-group-separator --text --binary-files= --directories= --devices= --exclude=
        --exclude-from< --exclude-dir= --include= --recursive --dereference-recursive
        --line-buffered --binary --version --help""",
        pattern_options="-e -f --regexp --file",
        follows="-R --dereference-recursive",
        picks="--include",
        match=("grep -rn 'foo(' .", "grep /api/v1 a", "grep -A5 -e -x -e /y a", "grep -c '' a"),
        no_match=("grep -f../x a", "grep -e x /etc/passwd", "grep -r x --include=.env ."),
    ),
    Rule(
        id="read.rg",
        needs_guard=True,
        programs="rg",
        options="""-A= -B= -C= -E= -F -H -I -L -M= -N -P -S -T= -U -V -a -b -c -d= -e= -f< -g= -h
        -i -j= -l -m= -n -o -p -q -r= -s -t= -u -v -w -x -0 -. --after-context= --before-context=
        --context= --binary --block-buffered --byte-offset --case-sensitive --color= --colors=
        --column --context-separator= --count --count-matches --crlf --encoding= --engine= --file<
        --field-context-separator= --field-match-separator= --files --files-with-matches
        --files-without-match --fixed-strings --follow --glob= --glob-case-insensitive --heading
        --help --hidden --iglob= --ignore-case --ignore-file< --include-zero --invert-match --json
        --line-buffered --line-number --line-regexp --max-columns= --max-columns-preview
        --max-count= --max-depth= --maxdepth= --max-filesize= --multiline --multiline-dotall
        --no-column --no-config --no-context-separator --no-filename --no-follow --no-heading
        --no-hidden --no-ignore --no-ignore-dot --no-ignore-exclude --no-ignore-files
        --no-ignore-global --no-ignore-parent --no-ignore-vcs --no-line-number --no-messages
        --no-mmap --no-require-git --no-unicode --null --null-data --one-file-system
        --only-matching --passthru --path-separator= --pcre2 --pretty --quiet --regexp= --replace=
        --smart-case --sort= --sortr= --sort-files --stats --text --threads= --trim --type=
        --type-add= --type-list --type-not= --unrestricted --version --vimgrep --with-filename
        --word-regexp --auto-hybrid-regex --debug --dfa-size-limit= --regex-size-limit= --mmap
        --no-binary --no-crlf --no-fixed-strings --no-ignore-messages --no-json --no-line-buffered
        --no-multiline --no-pcre2 --no-pcre2-unicode --no-pre --no-search-zip --no-stats --no-text
        --no-trim --passthrough --pcre2-version --type-clear=""",
        pattern_options="-e -f --regexp --file --files",
        follows="-L --follow",
        picks="-g --glob --iglob",
        refine=_rg,
        match=("rg -n 'a|b' -S src", "rg --files -g .env", "rg /api -tpy --hidden -g '!.env'"),
        no_match=("rg --pre sh x", "rg --pre=sh x", "rg -z x", "rg --files /", "rg x -g .env"),
    ),
    Rule(
        id="read.fd",
        needs_guard=True,
        programs="fd fdfind",
        options="""-H -I -u -s -i -g -F -a -p -0 -1 -L -d= -t= -e= -E= -S= -c= --hidden --no-ignore
        --no-ignore-vcs --unrestricted --case-sensitive --ignore-case --glob --regex --follow
        --fixed-strings --absolute-path --full-path --print0 --max-depth= --min-depth= --type=
        --extension= --exclude= --size= --color= --max-results= --changed-within=
        --changed-before= --strip-cwd-prefix --version""",
        operands="list",
        pattern_options="",
        follows="-L --follow",
        match=("fd -e py test src",),
        no_match=("fd -x rm", "fd . /etc"),
    ),
    Rule(
        id="read.sed",
        needs_guard=True,
        programs="sed",
        options="""-n -E -r -s -u -z -e= -f< -i? -l= --quiet --silent --regexp-extended --separate
        --unbuffered --null-data --expression= --file< --in-place? --line-length= --sandbox
        --version --help""",
        operands=None,
        writes="-i --in-place",
        refine=refine_sed,
        match=("sed -n '10,40p' a", "sed -n '/^def w/,/e$/{p;n}' a", "sed -E 's|[^|]*/||g;2q'"),
        no_match=("sed -ni p a", "sed --in-p p a", "sed 'w b' a", "sed s/a/b/e", "sed 'r ../a'"),
    ),
    Rule(
        id="read.awk",
        programs="awk gawk mawk nawk",
        options="-F= -v= -f< --version",
        stops_at_operand=True,
        pattern_options="-f",
        refine=refine_awk,
        match=("awk -F/ 'NR > 1 && /a|b/ { print ($1 > 2), $2 / 3 }' a", "awk '{print \"a>b\"}'"),
        no_match=("awk '{print > \"b\"}'", "awk 'BEGIN{system(\"id\")}'", "awk -i inplace 1 a"),
    ),
    Rule(
        id="read.sort",
        needs_guard=True,
        programs="sort",
        options="""-b -c -C -d -f -g -h -i -k= -m -M -n -o> -r -R -s -S= -t= -u -V -z --check?
        --ignore-leading-blanks --dictionary-order --ignore-case --general-numeric-sort --key=
        --human-numeric-sort --ignore-nonprinting --merge --month-sort --numeric-sort --output>
        --reverse --random-sort --sort= --stable --buffer-size= --field-separator= --unique
        --version-sort --zero-terminated --parallel= --debug --version --help""",
        writes="-o --output",
        match=("sort -t / -k2,2nr a", "sort -to a"),
        no_match=("sort -o b a", "sort -rob a", "sort --out=b a", "sort --compress-program=sh"),
    ),
    Rule(
        id="read.shuf",
        needs_guard=True,
        programs="shuf",
        options="-n= -i= -r -z --head-count= --input-range=",
        match=("shuf -n 3 a",),
        no_match=("shuf -o b a",),
    ),
    Rule(
        id="read.uniq",
        needs_guard=True,
        programs="uniq",
        options="""-c -d -D -f= -i -s= -u -w= -z --count --repeated --all-repeated? --group?
        --skip-fields= --ignore-case --skip-chars= --unique --check-chars= --zero-terminated""",
        refine=_second_is_output,
        match=("uniq -c a", "uniq -w 3 a"),
        no_match=("uniq a b", "uniq - b"),
    ),
    Rule(
        id="read.xxd",
        needs_guard=True,
        programs="xxd",
        options="-a -b -c= -e -g= -i -l= -p -s= -u",
        stops_at_operand=True,
        joins_values=False,
        refine=_xxd,
        match=("xxd -l 64 a", "xxd -g1 a"),
        no_match=("xxd a b", "xxd a -p", "xxd -r a", "xxd -ps a b"),
    ),
    Rule(
        id="read.bytes",
        programs="hexdump base64 base32",
        options="-C -b -c -d -v -x -e= -n= -s= -w= --decode --wrap= --canonical",
        match=("hexdump -C -n 64 a", "base64 -d"),
        no_match=("base64 -o b a", "hexdump -f a"),
    ),
    Rule(
        id="read.strings",
        programs="strings",
        options="-# -a -f -n= -t= -e=",
        refine=_strings,
        match=("strings -n 8 a",),
        no_match=("strings @a",),
    ),
    Rule(
        id="read.diff",
        programs="diff",
        options="""-# -a -b -B -c -C= -d -e -E -i -I= -N -p -q -r -s -t -T -u -U= -w -W= -x= -X< -y
        -Z --brief --color? --context? --unified? --recursive --new-file --side-by-side --width=
        --suppress-common-lines --ignore-case --ignore-all-space --ignore-space-change --label=
        --ignore-blank-lines --ignore-trailing-space --ignore-matching-lines= --strip-trailing-cr
        --exclude= --exclude-from< --report-identical-files --no-dereference --text --minimal
        --show-c-function --normal --version""",
        refine=_diff,
        match=("diff -u a b", "diff -rq src lib"),
        no_match=("diff a /etc/passwd", "diff --from-file=/etc/passwd a", "diff -l a b"),
    ),
    Rule(
        id="read.file",
        needs_guard=True,
        programs="file",
        options="-b -h -i -I -k -L -N --brief --mime --mime-type --mime-encoding --dereference",
        match=("file -b --mime-type a",),
        no_match=("file -C -m a", "file -f a"),
    ),
    Rule(
        id="read.tree",
        needs_guard=True,
        programs="tree",
        options="""-a -d -f -i -l -x -L= -P= -I= -q -N -Q -p -u -g -s -h -D -F -v -t -c -U -r -n -C
        -A -J -X --dirsfirst --filesfirst --noreport --prune --gitignore --matchdirs --du --si
        --ignore-case --charset= --filelimit= --sort= --version""",
        joins_values=False,
        operands="list",
        follows="-l",
        match=("tree -L 2 -I 'a|b' src", "tree -aL 2", "tree -L2"),
        no_match=("tree -o b", "tree -Lo 1 b", "tree -R -L 1", "tree /"),
    ),
    Rule(
        id="read.jq",
        programs="jq",
        options="""-a -c -C -e -j -M -n -r -R -s -S --arg== --argjson== --rawfile== --slurpfile==
        --indent= --tab --compact-output --raw-output --join-output --ascii-output --null-input
        --raw-input --slurp --sort-keys --exit-status --color-output --monochrome-output --stream
        --raw-output0 --seq --args --jsonargs --unbuffered --version""",
        pattern_options="",
        refine=_jq,
        match=("jq -r '.include // \"/\"' a", "jq --arg p /x '$p' a"),
        no_match=("jq --rawfile x .env -n .", "jq -f a", "jq 'import \"../a\" as $a; $a'"),
    ),
    Rule(
        id="read.date",
        programs="date",
        options="-d= -u -R -I? -r< --date= --utc --iso-8601? --rfc-3339= --rfc-email --reference<",
        operands=None,
        refine=_date,
        match=("date +%s", "date -u -d yesterday"),
        no_match=("date -s now", "date 01010000"),
    ),
    Rule(
        id="read.hostname",
        programs="hostname",
        options="-s",
        refine=_no_operands,
        match=("hostname",),
        no_match=("hostname x", "hostname -F a"),
    ),
    Rule(
        id="long.sleep",
        programs="sleep",
        kind="long",
        any_option=True,
        operands=None,
        match=("sleep 5",),
        no_match=("echo sleep",),
    ),
)
