"""The shapes that credentials take in text.

Patterns are RE2 over bytes, and none matches across a line end. The secret is the last group that
matched. A pattern finds candidates quickly; `confirm` then tells a literal credential from code or
a placeholder.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import re2
from msgspec import Struct

MARKER = b"[REDACTED]"
# After the colon in a URL this is no password, though an `@` may follow, as in `:3000/@vite`.
PORT = r"(?:\d{1,5}|\$[A-Z_]+)[/?#,;]"

# Start and end of a secret, after the start of the match that revealed it.
Span = tuple[int, int, int]


class SecretPattern(Struct, frozen=True):
    pattern: bytes
    # Called with the secret and the whole match.
    confirm: Callable[[bytes, Any], object] | None = None


def _compile(pattern: bytes, *, groups: bool = True) -> Any:
    result = re2.compile(pattern, _options(groups))
    # The library's own cache would hold on to what ours have let go.
    re2.purge()
    return result


compiled = lru_cache(maxsize=64)(_compile)
# These patterns change with each new value in an env file, and each can take a megabyte.
compiled_with_values = lru_cache(maxsize=12)(_compile)


@lru_cache(maxsize=2)
def compiled_set(patterns: tuple[bytes, ...]) -> Any:
    """Its `Match` tells in one pass which of the patterns occur."""
    members = re2.Set.SearchSet(_options(groups=False))
    for pattern in patterns:
        members.Add(pattern)
    members.Compile()
    return members


def _options(groups: bool) -> Any:
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1
    options.never_capture = not groups
    options.max_mem = 32 << 20
    # RE2 would print the pattern, which may hold secret values.
    options.log_errors = False
    return options


_PLACEHOLDER = (
    rb"(?i)^(?:[<\[{(+,.:;)\\]|[$#][{(]|%\w+%$|\$[a-z_][a-z_]*\d?$|your|x{4}|process\.env)"
    rb"|\{\w*\}|\{\{|%[s(]|\.\.\.|\*\*\*|\[REDACTED"
    rb"|^(?:(?:new|old|current|user|my|the)[_-]?)?(?:pass(?:word|wd|phrase)?|pwd?|secret|token)$"
    rb"|^(?:true|false|none|null|nil|undefined|string|required|optional|hidden|redacted)\??$"
)
# A variable or a type that happens to hold a digit: password2, self.sha256, Uint8Array.
_CODE_NAME = (
    rb"^(?:[\w.]*(?:Key|Token|Secret|Password)s?(?:[A-Z][a-z]+)*|(?i:"
    rb"[a-z_]+\d{0,3}[a-z_]*(?:\??\.[a-z_]+\d{0,3}[a-z_]*)+|(?:[a-z]+\d{0,3})?(?:_+[a-z]+\d{0,3})+"
    rb"|[a-z]*(?:pass|pw|secret|token|key)[a-z]*\d?"
    rb"|[a-z]*(?:int|base|utf|sha|bytes|md|oauth|aes|argon)\d+[a-z_]*))$"
)


def is_placeholder(value: bytes) -> bool:
    # The standard engine answers sooner, and this pattern gives it no cause to backtrack far.
    return re.search(_PLACEHOLDER, value) is not None


def _is_literal(secret: bytes, _: Any) -> bool:
    return not is_placeholder(secret)


def _looks_generated(secret: bytes, _: Any = None) -> bool:
    """Letters mixed with digits, or with more changes of case than words have."""
    if len(secret) < 8 or is_placeholder(secret):
        return False
    if re.search(rb"\d", secret):
        return bool(re.search(rb"[A-Za-z]", secret)) or (secret.isdigit() and len(secret) >= 16)
    return len(secret) >= 16 and len(re.findall(rb"[a-z][A-Z]", secret)) * 5 >= len(secret)


def _is_path_or_url(value: bytes) -> bool:
    return bool(re.match(rb"~/|/[a-z._-]+/|[a-z]+://", value))


def _is_no_port(secret: bytes, _: Any) -> bool:
    return not (re.match(PORT.encode(), secret) or is_placeholder(secret))


def _confirm_quoted(secret: bytes, match: Any) -> bool:
    name = match[1].lower()
    if _is_path_or_url(secret):
        return False
    if b"token" in name or b"credential" in name or b"auth" in name:
        return _looks_generated(secret)
    # A constant that spells a name, as in RESET_PASSWORD = "reset_password", is no credential.
    ends_in_name = secret.lower().replace(b"-", b"_").endswith(name.replace(b"-", b"_"))
    spells_name = ends_in_name and re.fullmatch(rb"[a-z]+[A-Z]\D*|\D*[_.-]\D*", secret)
    return not (spells_name or is_placeholder(secret))


def _confirm_phrase(secret: bytes, _: Any) -> bool:
    """Tells a passphrase from a label or a message about one."""
    is_sentence = secret[:1].isupper() and not re.search(rb"\d\S", secret)
    about_passwords = re.search(rb"(?i)pass|\b(?:is|must|not|required|invalid|if|or)\b", secret)
    return not (is_sentence or about_passwords or is_placeholder(secret))


def _confirm_bare(secret: bytes, match: Any) -> bool:
    if len(secret) < 6:
        return False
    is_expression = match.string.startswith((b"(", b"[", b"<"), match.end())
    if is_expression or _is_path_or_url(secret):
        return False
    if compiled(_CODE_NAME, groups=False).search(secret):
        return False
    return _looks_generated(secret) or (b"pass" in match[1].lower() and not is_placeholder(secret))


def _confirm_variable(secret: bytes, _: Any) -> bool:
    if re.match(rb"[A-Za-z_][\w.]*(?:[(\[]|[,)]+$)|[A-Z]+(?:_[A-Z]+)+$", secret):
        return False
    return not (is_placeholder(secret) or _is_path_or_url(secret))


_TOKEN_SHAPES = (
    rb"gh[pousr]_[A-Za-z0-9]{30,}",
    rb"github_pat_\w{30,}",
    rb"gl(?:pat|rt|dt|ptt)-[\w-]{20,}",
    rb"(?:AKIA|ASIA)[A-Z0-9]{16}\b",
    rb"AIza[\w-]{35}",
    rb"GOCSPX-[\w-]{24,}",
    rb"ya29\.[\w-]{30,}",
    rb"(?:xox[abeprs]|xapp)-\d[A-Za-z0-9-]{10,}",
    rb"[sr]k_(?:live|test)_[A-Za-z0-9]{16,}",
    rb"whsec_[A-Za-z0-9]{24,}",
    rb"sk-(?:ant|proj|svcacct|admin|or-v1)-[\w-]{20,}",
    rb"\bsk-[A-Za-z0-9]{20,}",
    rb"\b(?:hf|npm|gsk)_[A-Za-z0-9]{30,}",
    rb"pypi-AgE[\w-]{30,}",
    rb"dckr_pat_[\w-]{24,}",
    rb"do[opr]_v1_[a-f0-9]{40,}",
    rb"shp(?:at|ca|pa|ss)_[a-fA-F0-9]{32}",
    rb"\bhv[sb]\.[\w-]{24,}",
    rb"\bSG\.[\w-]{20,}\.[\w-]{30,}",
    rb"AGE-SECRET-KEY-1[A-Z0-9]{50,}",
    rb"eyJ[\w-]{8,}\.eyJ[\w-]{8,}(?:\.[\w-]{16,})?",
)
_TOKENS = SecretPattern(b"(" + b"|".join(_TOKEN_SHAPES) + b")")
_AUTHORIZATION = rb"""(?i:authorization)["'\]]{0,2} ?[:=,] ?["']?"""
_SCHEME = rb"(?i:bearer|basic|token) "

# What these replace is one word of letters, digits and `_ - . + / %`, never starting with a dash.
COMMAND_RULES = (
    _TOKENS,
    SecretPattern(rb"[a-z]{3}://[\w.%+-]*:([A-Za-z0-9][\w%+-]{3,})@", _is_literal),
    SecretPattern(_AUTHORIZATION + _SCHEME + rb"([A-Za-z0-9][\w+-]{11,})", _looks_generated),
)

_NAME = (
    rb"((?i:pass(?:word|wd|phrase)|_pass|_pwd|secret|token|credentials?|_auth"
    rb"|(?:api|access|account|secret|private|signing|encryption|master|license)[_-]?key"
    rb"|secret_key_base|client-key-data))"
)
_ASSIGN = rb"""(?:\\?["']\]?)?[ \t]*(?:=>|:=|[:=]|: ?&?(?i:str|string) ?=)[ \t]*"""
_BARE = rb"""[^\s\x00"'`\\,;&()<>\[\]{}]"""
_DATABASE = rb"(?:postgres|postgresql|mysql|mariadb|mssql|mongodb|rediss?|amqps?|smtps?)(?:\+\w+)?"
_WEBHOOKS = (
    rb"hooks\.slack\.com/(?:services|workflows|triggers)/",
    rb"discord(?:app)?\.com/api/(?:v\d+/)?webhooks/\d+/",
    rb"\.office\.com/webhook(?:b2)?/",
    rb"hooks\.zapier\.com/hooks/catch/",
    rb"api\.telegram\.org/bot\d+:",
)

TEXT_RULES = (
    _TOKENS,
    SecretPattern(rb"""://[^\s\x00:/?#"'<>]*:([^\s\x00/?#"'<>]+)@[\w\[]""", _is_literal),
    SecretPattern(rb"https?://([A-Za-z0-9_-]{20,})[:@]", _looks_generated),
    SecretPattern(_DATABASE + rb"""://[\w.%+-]*:([^\s\x00@"'<>]+)@[\w\[]""", _is_no_port),
    SecretPattern(b"(?:%s)([\\w@/-]{12,})" % b"|".join(_WEBHOOKS), _looks_generated),
    SecretPattern(
        rb"[?&](?i:key|sig|signature|x-amz-signature)=([\w%+/=.-]{16,})", _looks_generated
    ),
    SecretPattern(
        _AUTHORIZATION + rb"(?i:basic) ([A-Za-z0-9+/]{8,}=*)", lambda s, _: not s[1:].islower()
    ),
    SecretPattern(
        rb"(?:" + _AUTHORIZATION + rb"(?:[A-Za-z]+ )?|Bearer )([\w+/~-][\w+/~.=-]{7,})",
        lambda s, _: _looks_generated(s) and not (len(s) < 40 and compiled(_CODE_NAME).search(s)),
    ),
    SecretPattern(
        rb"""(?i:cookie): ([\w.-]+=[^\s"';\\]{8,}(?:; [\w.-]+=[^\s"';\\]*)*)""", _looks_generated
    ),
    SecretPattern(rb'"auth": ?"([A-Za-z0-9+/]{12,}=*)"', _looks_generated),
    SecretPattern(rb"machine \S+ login \S+ password (\S+)", _is_literal),
    SecretPattern(rb"<(?i:password)>([^\s<]{4,})</", _is_literal),
    SecretPattern(_NAME + _ASSIGN + rb"""b?\\?["']([^\s"'\\]{6,})\\?["']""", _confirm_quoted),
    SecretPattern(_NAME + _ASSIGN + rb"(%s*\d%s*)" % (_BARE, _BARE), _confirm_bare),
    SecretPattern(
        rb"(?i:pass(?:word|wd|phrase))"
        + _ASSIGN
        + rb"""["'](\w[\w!@#$^&*-]*(?: [\w!@#$^&*-]+)+)["']""",
        _confirm_phrase,
    ),
    SecretPattern(rb"--(?:password|token|api-key|secret) (\w%s{7,})" % _BARE, _looks_generated),
    # As `env` and env files print a variable. There even a plain word is a literal.
    SecretPattern(
        rb"(?:PASS(?:WORD|WD|PHRASE)|_PASS|SECRET|TOKEN|(?:API|ACCESS|SECRET|PRIVATE)_?KEY)="
        rb"""(?:"([^"\r\n]{4,})"|'([^'\r\n]{4,})'|([^\s\x00"'`\\;=][^\s\x00"'`\\;]{3,}))""",
        _confirm_variable,
    ),
)
