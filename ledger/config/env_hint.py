"""Notices settings that someone left in `./.env`, where they have no effect."""

import os
import re
from pathlib import Path

from ledger.config.env_file import MAX_ENV_FILE_BYTES
from ledger.config.settings import PARSERS, Settings
from ledger.errors import BadInput
from ledger.files import read_user_text

# Many projects have these for their own use.
_COMMON_NAMES = frozenset(
    {
        "HOST", "PORT", "LOG_LEVEL", "AUTH_TOKEN", "ALLOWED_ORIGINS", "TRUST_PROXY", "SANDBOX",
        "SESSION_TIMEOUT", "RATE_LIMIT_PER_MINUTE", "AUDIT_LOG",
    }
)  # fmt: skip
_ASSIGNED_NAME = re.compile(r"\s*(?:EXPORT\s+)?(\w+)\s*=")


def env_file_hint(settings: Settings) -> str | None:
    """Only names are looked at: the file belongs to the code under inspection."""
    path = Path(os.path.realpath(".env"))
    if path in settings.env_files or not os.path.isfile(path):
        return None
    try:
        text = read_user_text(path, "settings file", MAX_ENV_FILE_BYTES)
    except BadInput:
        return None
    assignments = filter(None, map(_ASSIGNED_NAME.match, text.upper().splitlines()))
    ours = PARSERS.keys() & {assignment[1] for assignment in assignments}
    if ours <= _COMMON_NAMES and len(ours) < 4:
        return None
    return (
        f"./.env sets {', '.join(sorted(ours))}, but settings are never read from there unasked. "
        "If the file is yours, add `--env-file .env`."
    )
