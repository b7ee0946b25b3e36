"""Finds the project that lists the workspace as one of its packages."""

import os
import re
from fnmatch import fnmatchcase
from pathlib import Path

from ledger.config.git_config import read_config

# By file, a pattern for the parts of it that list packages.
_MEMBERS = {
    "package.json": r'"workspaces"\s*:([^\]]*)',
    "pnpm-workspace.yaml": r"(?m)^packages:(.*(?:\n(?:[\s#-].*)?)*)",
    "Cargo.toml": r"(?m)^\s*members\s*=([^\]]*)",
    "pyproject.toml": r"(?m)^\s*members\s*=([^\]]*)",
    "go.work": r"(?m)^use\s*(\([^)]*|.*)",
    "pom.xml": r"<module>([^<]*)",
    "settings.gradle": r"(?m)^\s*include\s*(\([^)]*|.*)",
    "settings.gradle.kts": r"(?m)^\s*include\s*(\([^)]*|.*)",
}
_MAX_DEPTH = 4


def monorepo_root(workspace: Path, user_home: str) -> str | None:
    """Without it in view, a package manager takes a sibling for a package of the registry's."""
    for folder in workspace.parents[:_MAX_DEPTH] if workspace.is_dir() else ():
        if Path(user_home).is_relative_to(folder):
            return None
        own = str(workspace.relative_to(folder))
        for name, members in _MEMBERS.items():
            path = f"{folder}/{name}"
            # In a shared folder such as /tmp, anyone could have left the file.
            if os.access(path, os.F_OK) and os.stat(path).st_uid == workspace.stat().st_uid:
                listed = " ".join(re.findall(members, os.fsdecode(read_config(path))))
                words = re.findall(r"[\w@*.][\w@*./-]*", re.sub(r":(?=\w)", "/", listed))
                if any(fnmatchcase(own, os.path.normpath(word)) for word in words):
                    return str(folder)
    return None
