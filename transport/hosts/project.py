"""The folder that a host was started in, as a workspace."""

import os
from pathlib import Path

from ledger.config.settings import Settings, check_workspace
from ledger.errors import BadInput


def check_project(settings: Settings) -> None:
    """Commands must not get the user's whole home folder merely because a host started there."""
    workspace = settings.workspace_root
    holds_home = Path(os.path.realpath(os.path.expanduser("~"))).is_relative_to(workspace)
    if holds_home and not settings.names_workspace:
        raise BadInput(
            f"The host was started in {workspace}, which holds the user's whole home folder and "
            "is no project. Nothing ran. Ask the user to start it in a project's folder."
        )
    check_workspace(settings)
