"""What will not work in the sandbox, given this workspace's layout and the tools that it uses."""

import os
import shutil
import socket
import tempfile

from ledger.config.boundary import Boundary
from ledger.config.environment import Environment
from ledger.config.git_config import as_settings, ask_git
from ledger.config.known_tools import KNOWN_TOOLS, KnownTool
from ledger.config.repository import find_repository, local_remote
from ledger.config.settings import Settings
from ledger.files import within
from ledger.sandbox.home.overlays import Overlays, ShownCache, kernel_has_overlays
from ledger.sandbox.home.tool_settings import ToolSettings
from ledger.text import visible


def layout_faults(boundary: Boundary, environment: Environment) -> list[str]:
    faults = [
        f"{folder} in `writable` is not there, so commands cannot use it. Make it."
        for folder in boundary.writable
        if not folder.is_dir()
    ]
    repository = find_repository(boundary.workspace, environment.user_home)
    for root in dict.fromkeys((*boundary.monorepo, repository.root)):
        if not any(within(root, str(own)) for own in (boundary.workspace, *boundary.writable)):
            what = "an install" if root in boundary.monorepo else "a checkout"
            faults.append(
                f"The workspace is part of {root}, which is read-only, so {what} that changes it "
                "fails. Add it to `writable`, or make it the workspace."
            )
    query = ("config", "-z", "--get-regexp", r"^remote\..*\.(push)?url$")
    remotes = as_settings(ask_git(boundary.workspace, environment.read["PATH"], *query))
    for path in dict.fromkeys(local_remote(url or "", repository.root) for _, url in remotes):
        if path and not environment.is_writable(path):
            faults.append(f"git cannot push to the remote {visible(path)}. Add it to `writable`.")
    if not repository.is_writable:
        faults.append("The repository tracks your home, so git cannot commit. Run `git init` here.")
    if environment.kept_in_tmp is None:
        faults.append("/tmp does not lead to $TMPDIR in this sandbox. Use $TMPDIR.")
    return faults


def tools_in(environment: Environment) -> list[KnownTool]:
    names = set(os.listdir(environment.workspace))
    return [tool for tool in KNOWN_TOOLS if names.intersection(tool.marks.split())]


def tool_faults(settings: Settings, environment: Environment, tools: list[KnownTool]) -> list[str]:
    carried = ToolSettings(settings, str(environment.user_home), environment.users)
    faults = [
        f"{path} cannot be parsed, so commands lack it. Correct it." for path in carried.faulty
    ]
    for tool in tools:
        programs = [
            f"{environment.workspace}/{name}" if "/" in name else name
            for name in tool.programs.split()
        ]
        if not any(shutil.which(name, path=environment.project["PATH"]) for name in programs):
            faults.append(f"{tool.name} is not on the server's PATH. Install it, or extend PATH.")
        if settings.allow_network and (sources := carried.withheld.get(tool.name)):
            faults.append(
                f"{tool.name} gets no login or script from {', '.join(sources)}. Fetch what needs "
                "one in your own shell, or list a token's variable in `pass_variables`."
            )
    cached = [tool.name for tool in tools if any(map(os.path.isdir, carried.caches[tool.name]))]
    if cached and not (environment.covers_home and _can_overlay(environment)):
        faults.append(
            f"Your caches for {', '.join(cached)} are read-only or absent. Copy-on-write needs a "
            "bubblewrap that may mount, Linux 5.11, and XDG_CACHE_HOME on a local disk."
        )
    return faults


def _can_overlay(environment: Environment) -> bool:
    """Tried on the disk that would hold the changes."""
    if not kernel_has_overlays():
        return False
    nearest = next(folder for folder in environment.cache.parents if folder.is_dir())
    with tempfile.TemporaryDirectory(dir=nearest, ignore_cleanup_errors=True) as folder:
        os.mkdir(lower := f"{folder}/lower")
        overlays = Overlays(f"{folder}/overlays")
        try:
            with overlays.request([ShownCache(lower, lower, False, "")]) as server:
                mounts = socket.recv_fds(server, 64, 1)[1]
        except OSError:
            return False
        finally:
            overlays.close()
        for mount in mounts:
            os.close(mount)
    return bool(mounts)
