"""The workspace's repository, as a sandbox shows it and as a run is held to account for it.

Its git folder is writable wherever it lies, but hooks and configuration are not. In that folder:

- each configuration file is mounted, with a private copy in front of it (`private_config`);
- the files of a worktree that git must be able to remove are left open, and vetted (`vetting`);
- whatever a run creates is vetted too.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from functools import cached_property

from blake3 import blake3
from msgspec import Struct

from ledger.config.boundary import Boundary, git_folders_at
from ledger.config.environment import Environment
from ledger.config.git_config import read_config
from ledger.config.protected import (
    GIT_CONFIG_FILES,
    Survey,
    inner_git_folders,
    is_husky_folder,
    survey,
)
from ledger.config.repository import Repository, find_repository, linked_worktrees
from ledger.files import file_stamp, within
from ledger.format.vocabulary import SandboxBackend
from ledger.sandbox.git.private_config import MOUNT_POINT, PrivateConfig, has_mount_point
from ledger.sandbox.git.private_hooks import PrivateHooks
from ledger.sandbox.git.user_settings import UserSettings
from ledger.sandbox.git.vetting import Vetting, named_keys
from ledger.sandbox.git.wrapper import GitWrapper
from ledger.sandbox.spawn import Spawn
from ledger.text import visible


class GitView(Struct, frozen=True, kw_only=True):
    """What git adds to a sandbox."""

    repository: Repository
    readable: tuple[str, ...]
    # The rest is for writes only.
    folders: tuple[str, ...] = ()
    writable: tuple[str, ...] = ()
    # Private folders of ours that commands read, and that they write.
    own_readable: tuple[str, ...] = ()
    own_writable: tuple[str, ...] = ()
    # Every protected path, where they lead, and the real paths of those that get a read-only mount.
    protected: tuple[str, ...] = ()
    survey: Survey = survey(())
    mounted: tuple[str, ...] = ()
    # By path: a link to lay over that file, or a writable folder to show in that folder's place.
    links_over: dict[str, str] = {}
    copies: dict[str, str] = {}


class WorkspaceGit:
    def __init__(self, boundary: Boundary, environment: Environment) -> None:
        self.backend: SandboxBackend = "none"
        self.search_path = environment.read["PATH"]
        self.user = UserSettings(boundary.workspace, environment.user_home, self.search_path)
        self.workspace = str(boundary.workspace)
        self.more_writable = tuple(map(str, boundary.writable))
        self.environment = environment
        self._boundary = boundary
        # Commands read the first of these folders and write the second. The third is ours alone.
        self._shown = f"{environment.temp}/git/shown"
        self._marks = f"{environment.temp}/git/marks"
        self._private = f"{environment.temp}/git/private"
        self._view: GitView | None = None
        self._landmarks = survey(())
        self._version: object = None
        self.wrapper: GitWrapper | None = None
        self.configs: dict[str, PrivateConfig] = {}
        self.hooks: dict[str, PrivateHooks] = {}

    @property
    def is_prepared(self) -> bool:
        """Not before the first write, nor after a cleaner of old files has come by."""
        return os.access(self._shown, os.F_OK)

    def repository(self) -> Repository:
        return find_repository(self._boundary.workspace, self.environment.user_home)

    def view(self, *, writes: bool) -> GitView:
        """For writes, the temp folder must exist. Each write asks, so the answer is kept."""
        if not writes:
            repository = self.repository()
            elsewhere = self._elsewhere(linked_worktrees(repository))
            readable = (*repository.git_folders, *elsewhere.values())
            return GitView(repository=repository, readable=readable)
        if self._view is None or not self.is_current(self._view):
            self._prepare()
            repository = self.repository()
            self._landmarks = survey(self._landmarks_of(repository))
            layout = self._layout(repository)
            self._view = self._look(repository)
            self._version = layout, self._own_version()
        return self._view

    def is_current(self, view: GitView) -> bool:
        return (
            view is self._view
            and self._landmarks.is_current()
            and view.survey.is_current()
            and not self._boundary.named.are_stale()
            and self._version == (self._layout(view.repository), self._own_version())
        )

    def _landmarks_of(self, repository: Repository) -> Iterator[str]:
        """What decides, by coming or going, which repository is the workspace's."""
        yield self._shown
        for folder in map(str, (self._boundary.workspace, *self._boundary.workspace.parents)):
            yield f"{folder}/.git/HEAD"
            if repository.git_folders and folder == repository.root:
                break
        for top in repository.git_folders:
            yield from (f"{top}/{name}" for name in ("HEAD", MOUNT_POINT))

    def _layout(self, repository: Repository) -> object:
        """The rest of what a view rests on. It costs next to nothing in a plain repository."""
        entry = f"{repository.root}/.git"
        inner = [folder for top in repository.git_folders for folder in inner_git_folders(top)]
        return (
            entry not in repository.git_folders and file_stamp(entry),
            [(folder, file_stamp(f"{folder}/locked")) for folder in inner],
            inner and linked_worktrees(repository),
        )

    def _own_version(self) -> object:
        return self._boundary.named.edition, [hooks.folder for hooks in self.hooks.values()]

    def _look(self, repository: Repository) -> GitView:
        worktrees = linked_worktrees(repository)
        elsewhere = self._elsewhere(worktrees)
        writable = repository.git_folders if repository.is_writable else ()
        removable = [
            own
            for own, at in worktrees.items()
            if not (own in elsewhere or at == f"{repository.root}/.git" or _is_locked(own, at))
        ]
        protected = self._boundary.protected_now(self.search_path)
        protected += tuple(f"{own}/gitdir" for own in worktrees if own not in removable)
        found = survey(protected)
        mounted = tuple(
            path
            for path in found.present
            if _is_below(path, (self.workspace, *writable, *self.more_writable))
            and not _is_below(path, removable)
        )
        coverable = mounted if self.backend == "bubblewrap" else ()
        configs = [self._config(path) for path in coverable if _can_have_copy(path)]
        copies = {f"{os.path.dirname(each.real)}/{MOUNT_POINT}": each.folder for each in configs}
        copies |= {path: self._hooks(path).folder for path in coverable if is_husky_folder(path)}
        return GitView(
            repository=repository,
            readable=(*repository.git_folders, *elsewhere.values(), *self._boundary.named.hooks),
            folders=self.folders(repository),
            writable=tuple(folder for folder in writable if not within(folder, self.workspace)),
            own_readable=(self._shown,),
            own_writable=(self._marks,),
            protected=protected,
            survey=found,
            mounted=mounted,
            links_over={config.real: config.link for config in configs},
            copies=copies,
        )

    def folders(self, repository: Repository) -> tuple[str, ...]:
        """The git folders that are the workspace's now, with those that a run has just made."""
        own = map(str, git_folders_at(self._boundary.workspace / ".git"))
        tops = dict.fromkeys((*repository.git_folders, *map(os.path.realpath, own)))
        inner = (folder for top in tops for folder in inner_git_folders(top))
        return tuple(dict.fromkeys((*tops, *inner)))

    @cached_property
    def _program(self) -> str | None:
        return shutil.which("git", path=self.search_path)

    def _elsewhere(self, worktrees: dict[str, str | None]) -> dict[str, str]:
        """git takes a worktree for dead, and prunes it, unless it sees that one's `.git` file."""
        own = (self.workspace, str(self.environment.temp), str(self.environment.cache))
        return {folder: at for folder, at in worktrees.items() if at and not _is_below(at, own)}

    def _prepare(self) -> None:
        if not self.is_prepared:
            self.configs.clear()
            self.hooks.clear()
            try:
                for folder in (self._shown, self._marks, self._private):
                    os.makedirs(folder, exist_ok=True)
                if self._program:
                    self.wrapper = GitWrapper(self._program, self._shown, self._marks, self.user)
            except OSError:
                # The disk may be full. Left there, the folder would pass for a finished one.
                shutil.rmtree(self._shown, ignore_errors=True)
                raise

    def _config(self, path: str) -> PrivateConfig:
        if path not in self.configs:
            git_folder, name = os.path.split(path)
            key = blake3(os.fsencode(git_folder)).hexdigest(8)
            folder, link = f"{self._private}/{key}", f"{self._shown}/{key}-{name}"
            self.configs[path] = PrivateConfig(path, folder, link, self.search_path)
        return self.configs[path]

    def _hooks(self, path: str) -> PrivateHooks:
        if path not in self.hooks:
            self.hooks[path] = PrivateHooks(path, self._private)
        return self.hooks[path]


class GitRun:
    """git's part in one run that may write."""

    def __init__(self, git: WorkspaceGit, *, is_alone: bool) -> None:
        self._git = git
        self.view = view = git.view(writes=True)
        self.search_path = git.search_path
        self.has_mounts = git.backend == "bubblewrap"
        environment = git.environment
        private = (environment.scratch, environment.private_home)
        self.writable = (git.workspace, *view.writable, *git.more_writable, *private)
        self._wrapper = git.wrapper if git.backend != "none" else None
        if self._wrapper:
            self._wrapper.tell(view.repository.root, view.protected, self.writable)
        self._configs = [git.configs[path] for path in view.links_over]
        for config in self._configs:
            config.synchronise()
            if is_alone:
                config.forget_lock()
        self._hooks = {path: git.hooks[path] for path in view.copies if path in git.hooks}
        for hooks in self._hooks.values():
            hooks.reset()
        self._global_file = f"{environment.private_home}/.gitconfig"
        self._global_text = read_config(self._global_file, follow=False)
        self.vetting = Vetting(
            view.folders,
            mounted=view.mounted,
            writable=self.writable,
            private=private,
            search_path=git.search_path,
        )

    def adapt(self, spawn: Spawn) -> Spawn:
        if self._wrapper is None:
            return spawn
        return self._wrapper.placed_before(spawn, self._git.environment.project["PATH"])

    def synchronise(self) -> None:
        """Let the run see what the user has changed in git's configuration."""
        for config in self._configs:
            config.synchronise()

    def is_as_found(self) -> bool:
        """Whether the repository's layout and every protected path are as the run found them."""
        return self._git.is_current(self.view)

    def folders_now(self) -> tuple[str, ...]:
        return self._git.folders(self.view.repository)

    def end(self) -> dict[str, str]:
        """Where git behaved otherwise than outside the sandbox, by code."""
        notes = self._wrapper.take_notes() if self._wrapper else {}
        if dropped := [key for config in self._configs for key in config.take_dropped()]:
            notes["git_setting_refused"] = (
                f"The change to git's {named_keys(dropped)} was refused and has no effect, "
                "whatever the command printed. Only settings that can run no program, such as "
                "tracking and remotes, leave the sandbox. Ask the user to make this change."
            )
        if rewritten := [path for path, hooks in self._hooks.items() if hooks.reset()]:
            notes["git_hooks_refused"] = (
                f"The change to the hooks in {visible(', '.join(rewritten))} was refused and has "
                "no effect, since git would run them outside the sandbox. Ask the user to make it."
            )
        if self._global_text not in (b"", read_config(self._global_file, follow=False)):
            notes["git_global_private"] = (
                "The command changed only the sandbox's copy of the global git settings, which "
                "lasts until the server restarts. Ask the user to change their own."
            )
        return notes


def _is_below(path: str, folders: Iterable[str]) -> bool:
    return any(path.startswith(f"{folder}/") for folder in folders)


def _can_have_copy(path: str) -> bool:
    folder, _, name = path.rpartition("/")
    is_config = name in GIT_CONFIG_FILES and os.access(f"{folder}/HEAD", os.F_OK)
    return is_config and has_mount_point(folder)


def _is_locked(own: str, entry: str | None) -> bool:
    """A locked worktree that cannot be found may be on a disk that comes back."""
    return entry is None and os.access(f"{own}/locked", os.F_OK)
