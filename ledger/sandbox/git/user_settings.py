"""The user's global git settings, as commands get them: a copy that holds no credential."""

import os
import re
from pathlib import Path

from ledger.config.git_config import Setting, as_settings, ask_git, config_text, read_config
from ledger.config.git_keys import is_preference

# These can run programs, but only inside the sandbox, and they hold no secret.
_ALSO_CARRIED = re.compile(
    r"safe\.directory|core\.hookspath|protocol\.file\.allow|filter\..+|merge\..+\.\w+"
    r"|diff\..+\.(textconv|xfuncname|wordregex|binary)"
)
_REWRITE = re.compile(r"url\..*\.(push)?insteadof")
# `git@host` is no secret, but a token can stand as the user name of an HTTP address.
_CREDENTIAL = re.compile(r"https?://[^/]*@|://[^/@]*:[^/@]*@")
# The settings that name a file, each with git's default in its own folder and our copy's name.
_FILES = {
    "core.excludesfile": ("ignore", ".gitignore"),
    "core.attributesfile": ("attributes", ".gitattributes"),
}
_SIGNING = ("commit.gpgsign", "tag.gpgsign")


class UserSettings:
    def __init__(self, workspace: Path, user_home: Path, search_path: str) -> None:
        query = ("config", "-z", "--global", "--includes", "--list")
        settings = as_settings(ask_git(workspace, search_path, *query))
        last = dict(settings)
        carried = [
            (key, os.path.expanduser(value) if value and key == "core.hookspath" else value)
            for key, value in settings
            if _is_carried(key, value or "")
        ]
        # By their place in a private HOME.
        self.files: dict[str, bytes] = {}
        own_folder = f"{os.environ.get('XDG_CONFIG_HOME') or user_home / '.config'}/git"
        for key, (default, copy) in _FILES.items():
            path = os.path.expanduser(last.get(key) or f"{own_folder}/{default}")
            self.files[copy] = read_config(path) if os.path.isabs(path) else b""
            carried.append((key, f"~/{copy}"))
        self.files[".gitconfig"] = config_text(carried)
        self.aliases = _aliases(carried)
        self.withheld_aliases = _aliases(settings).keys() - self.aliases.keys()
        self.signs = any(_is_on(last[key]) for key in _SIGNING if key in last)


def _is_carried(key: str, value: str) -> bool:
    if _CREDENTIAL.search(f"{key} {value}"):
        return False
    if key.startswith("alias."):
        # A shell alias is a script of the user's, which may hold a token.
        return not value.startswith("!")
    return bool(is_preference(key) or _ALSO_CARRIED.fullmatch(key) or _REWRITE.fullmatch(key))


def _aliases(settings: list[Setting]) -> dict[str, str]:
    aliases = ((key.partition("."), value) for key, value in settings)
    return {name: value for (section, _, name), value in aliases if section == "alias" and value}


def _is_on(value: str | None) -> bool:
    return value is None or value.lower() in ("true", "yes", "on", "1")
