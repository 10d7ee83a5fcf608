"""Follows a command's system calls, to find the real path of all that it looked at."""

import os
import re
import struct
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import ClassVar

from ipubuild.core.key.outside import is_kernels
from ipubuild.core.processes.programs import FOLDER_DESCRIPTOR
from ipubuild.core.processes.strace import Call, Unreadable, descriptor_path
from ipubuild.core.run.interpreters import interpreter_of

MOST_LINKS = 40  # As in Linux.
_EXAMINING = """access faccessat faccessat2 stat stat64 newfstatat fstatat64 statx statfs statfs64 chmod
    fchmodat fchmodat2 chown chown32 fchownat utime utimes utimensat utimensat_time64 futimesat
    truncate truncate64 getxattr listxattr setxattr removexattr inotify_add_watch name_to_handle_at"""
_EXAMINING_A_LINK = """lstat lstat64 readlink readlinkat lchown lchown32 lgetxattr llistxattr lsetxattr
    lremovexattr"""
_THROUGH_A_PROCESS = re.compile(r"/proc/(self|thread-self|\d+)(?:/task/\d+)?/(cwd|root|fd/\d+)")
_LOST_SCRIPT = "it ran a script and then removed or replaced it, so that script's interpreter is not known"
_HIDING = re.compile("CLONE_(?:NEWNS|NEWPID|UNTRACED)")
# These look up users or take log lines, and read nothing for the command.
_HARMLESS_SOCKETS = ("/dev/log", "/run/nscd/", "/var/run/nscd/", "/run/systemd/", "/var/lib/sss/")


@dataclass
class Accesses:
    """What a trace shows, by real path."""

    touched: set[str] = field(default_factory=set)
    present: set[str] = field(default_factory=set)  # Those of them for which a call succeeded.
    absent: set[str] = field(default_factory=set)
    read: set[str] = field(default_factory=set)
    listed: set[str] = field(default_factory=set)
    moved: set[str] = field(default_factory=set)  # All below these may have been read under another name.
    passed: dict[str, set[str]] = field(default_factory=dict)  # Links and folders, and where they led.
    names: set[str] = field(default_factory=set)  # The last part of each path that was opened.
    doubt: str = ""  # Why this may not be all.


class Replay:
    """The outside is taken as it stands now. In the command's own folders, the trace says what is a link."""

    def __init__(self, work: str, private: str, links: Mapping[str, str]) -> None:
        """`private` holds the working folder, and `links` are those that the command was given."""
        self.found = Accesses()
        self._work, self._private = work, private + "/"
        self._links = dict(links)
        self._outside_links: dict[str, str | None] = {}
        self._made: set[str] = set()  # Outside paths whose content has since come from the command alone.
        self._folders: dict[str, list[str]] = {}  # Each process's current one. Threads share the list.
        self._programs: dict[str, str] = {}  # By process.
        self._scripts: set[str] = set()  # Programs that their own processes went on to open.

    def follow(self, calls: list[Call]) -> Accesses:
        self._folders = {call.pid: [self._work] for call in calls[:1]}
        seen = set()  # A compiler examines the same few folders thousands of times.
        for call in calls:
            try:
                if call.pid not in self._folders:
                    raise Unreadable("a process has no known parent")
                handle = self._HANDLERS.get(call.name)
                if handle is Replay._examine:
                    if call in seen:
                        continue
                    seen.add(call)
                elif handle is not Replay._open or "O_CREAT" in call.arguments:
                    seen.clear()
                if handle:
                    handle(self, call)
                elif not call.has_failed:
                    raise Unreadable(f"it called {call.name}")
            except Unreadable as error:
                self.found.doubt = self.found.doubt or str(error)
        return self.found

    def _examine(self, call: Call) -> None:
        follows = call.name not in self._OF_A_LINK and "AT_SYMLINK_NOFOLLOW" not in call.arguments
        for path in self._paths(call)[:1]:
            self._look(call, path, follows)

    def _open(self, call: Call) -> None:
        flags, opened = call.arguments, descriptor_path(call.result)
        is_written = call.name == "creat" or "O_WRONLY" in flags
        is_new = call.name == "creat" or "O_TRUNC" in flags or ("O_EXCL" in flags and "O_CREAT" in flags)
        for path in self._paths(call)[:1]:
            if is_new or is_written:
                self._write(call, path, is_new, follows=True)
                continue
            real = self._look(call, path, "O_NOFOLLOW" not in flags)
            self.found.names.add(path.rpartition("/")[2])
            if call.has_succeeded and "O_PATH" not in flags and "O_TMPFILE" not in flags:
                self._read(real)
                if opened.startswith("/") and opened != real and not call.result.endswith("(deleted)"):
                    self._read(opened)
                if real == self._programs.get(call.pid):
                    self._scripts.add(real)
                    if not os.path.lexists(real):
                        raise Unreadable(_LOST_SCRIPT)

    def _execute(self, call: Call) -> None:
        for path in self._paths(call)[:1]:
            if not call.has_failed:
                self._programs[call.pid] = self._resolve(call, path, follows=True)[0]
            for _ in range(MOST_LINKS):
                if not path or not (path := self._run(call, path)):
                    break

    def _run(self, call: Call, path: str) -> str:
        """Returns the path of its interpreter, if it has one. Its absence can be why the call failed."""
        real = self._look(call, path, follows=True)
        if not call.has_failed:
            self._read(real)
        try:
            interpreter = interpreter_of(real) if os.path.isfile(real) else None  # noqa: PTH113
        except (OSError, struct.error):
            interpreter = None
        if interpreter is None and not call.has_failed:
            if os.path.lexists(real) or is_kernels(real):
                raise Unreadable(f"what loads the program {real} is not known")
            # It has gone. Unless it turns out to be a script, it is taken to have had the usual loader.
            interpreter = "/bin/sh"
        return os.path.join(self._folders[call.pid][0], interpreter) if interpreter else ""  # noqa: PTH118

    def _list(self, call: Call) -> None:
        if not (folder := descriptor_path(call.arguments)) and not call.has_failed:
            raise Unreadable("it listed a folder that strace could not name")
        if folder.startswith("/") and not self._is_made(folder):
            self.found.listed.add(folder)

    def _change_folder(self, call: Call) -> None:
        paths = self._paths(call) if call.name == "chdir" else []
        folder = self._look(call, paths[0], follows=True) if paths else descriptor_path(call.arguments)
        if call.has_succeeded:
            if not folder:
                raise Unreadable("it entered a folder that strace could not name")
            self._folders[call.pid][0] = folder

    def _fork(self, call: Call) -> None:
        if call.has_succeeded:
            folder = self._folders[call.pid]
            if call.name != "unshare":
                self._folders[call.result] = folder if "CLONE_FS" in call.arguments else [*folder]
            elif "CLONE_FS" in call.arguments:
                self._folders[call.pid] = [*folder]
            if _HIDING.search(call.arguments):
                raise Unreadable("it made a namespace or an untraced process")

    def _make(self, call: Call) -> None:
        for path in self._paths(call)[-1:]:
            real = self._write(call, path, is_new=True)
            if call.name.startswith("symlink") and not call.has_failed:
                self._links[real] = call.strings()[0]

    def _remove(self, call: Call) -> None:
        for path in self._paths(call)[:1]:
            real = self._look(call, path, follows=False)
            if call.has_succeeded:
                self._links.pop(real, None)

    def _link_or_rename(self, call: Call) -> None:
        if "RENAME_EXCHANGE" in call.arguments and not call.has_failed:
            raise Unreadable("it swapped two paths")
        if not (paths := self._paths(call)):
            return
        old = self._look(call, paths[0], "AT_SYMLINK_FOLLOW" in call.arguments) if paths[1:] else ""
        new = self._write(call, paths[-1], is_new=True)
        if old and not call.has_failed:
            self._read(old)
            self.found.moved.add(old)
            moved = [name for name in self._links if f"{name}/".startswith(f"{old}/")]
            links = {new + name.removeprefix(old): self._links[name] for name in moved}
            for name in moved if call.name.startswith("rename") else ():
                del self._links[name]
            self._links |= links | ({new: target} if (target := self._link(old)) else {})

    def _connect(self, call: Call) -> None:
        """A service that is already running reads files that no trace shows."""
        if (call.has_failed and "EINPROGRESS" not in call.result) or "AF_UNSPEC" in call.arguments:
            return
        socket = "".join(call.paths(self._folders[call.pid][0])[:1]) if 'sun_path="' in call.arguments else ""
        real = socket and self._resolve(call, socket, follows=True)[0]
        if not (
            socket.startswith(_HARMLESS_SOCKETS) or real.startswith(self._private) or self._is_made(real)
        ):
            raise Unreadable(f"it connected to {socket or 'a server'}, which may read files for it")

    def _paths(self, call: Call) -> list[str]:
        """A call with no path is about a descriptor, and was counted when that was opened."""
        paths = call.paths(self._folders[call.pid][0])
        if not paths and "NULL" not in call.arguments and not call.has_failed:
            raise Unreadable(f"strace could not read the path given to {call.name}")
        if call.name == "execveat" and paths[:1] == [""]:
            return [descriptor_path(call.arguments)]
        return paths if paths[1:] and call.name.startswith("symlink") else [*filter(None, paths)]

    def _look(self, call: Call, path: str, follows: bool) -> str:
        real, passed = self._resolve(call, path, follows)
        self._pass(real, passed)
        if not self._is_made(real):
            self.found.touched.add(real)
            if call.has_succeeded:
                self.found.present.add(real)
            elif call.result.startswith("-1 ENOENT"):
                self.found.absent.add(real)
        return real

    def _read(self, real: str) -> None:
        if not self._is_made(real):
            self.found.touched.add(real)
            self.found.read.add(real)

    def _write(self, call: Call, path: str, is_new: bool, follows: bool = False) -> str:
        """A write outside tells nothing, unless it fails. An input that is written to counts as read."""
        real, passed = self._resolve(call, path, follows)
        if call.has_failed:
            self._look(call, path, follows)
            self._look(call, real.rpartition("/")[0] or "/", follows=False)
        elif not real.startswith(self._private):
            self._pass(real, passed)
            self._made.update([real] if is_new and not is_kernels(real) else [])
        else:
            self._look(call, path, follows)
        if is_new and not call.has_failed:
            self._links.pop(real, None)
            if real in self._scripts:
                raise Unreadable(_LOST_SCRIPT)
        return real

    def _pass(self, real: str, passed: Iterable[str]) -> None:
        for each in passed:
            if not self._is_made(each):
                self.found.passed.setdefault(each, set()).add(real)

    def _resolve(self, call: Call, path: str, follows: bool) -> tuple[str, list[str]]:
        """The real path, and what decided the way to it: each link, and each folder that `..` left."""
        real, passed, pending = "", list[str](), path.split("/")[::-1]
        links = 0
        while pending:
            part = pending.pop()
            if part == "..":
                passed += [real] if real else []
                real = real.rpartition("/")[0]
            elif part and part != ".":
                parent, real = real, f"{real}/{part}"
                if not (pending or follows) or links == MOST_LINKS:
                    continue
                target = self._in_proc(call, real, pending) if parent.startswith("/proc") else None
                if target := target or self._link(real):
                    links += 1
                    passed.append(real)
                    real = "" if target[0] == "/" else parent
                    pending += target.split("/")[::-1]
        return real or "/", passed

    def _link(self, path: str) -> str | None:
        if path in self._links or path.startswith((self._private, "/proc/")) or self._is_made(path):
            return self._links.get(path)
        if path not in self._outside_links:
            self._outside_links[path] = None
            with suppress(OSError):
                self._outside_links[path] = os.readlink(path)  # noqa: PTH115
        return self._outside_links[path]

    def _in_proc(self, call: Call, path: str, rest: list[str]) -> str | None:
        if not (found := _THROUGH_A_PROCESS.fullmatch(path)):
            return None
        if folder := self._folders.get(found[1] if found[1].isdigit() else call.pid):
            known = {"root": "/", "cwd": folder[0], f"fd/{FOLDER_DESCRIPTOR}": self._work}
            if found[2] in known:
                return known[found[2]]
        if any(rest):
            raise Unreadable(f"it used a path through {path}")
        return None

    def _is_made(self, path: str) -> bool:
        while self._made and path:
            if path in self._made:
                return True
            path = path.rpartition("/")[0]
        return False

    _OF_A_LINK = frozenset(_EXAMINING_A_LINK.split())
    _HANDLERS: ClassVar[dict[str, Callable[["Replay", Call], None]]] = {
        name: handle
        for names, handle in [
            (f"{_EXAMINING} {_EXAMINING_A_LINK}", _examine),
            ("open openat openat2 creat", _open),
            ("execve execveat", _execute),
            ("getdents getdents64", _list),
            ("chdir fchdir", _change_folder),
            ("clone clone3 fork vfork unshare", _fork),
            ("mkdir mkdirat mknod mknodat symlink symlinkat", _make),
            ("unlink unlinkat rmdir", _remove),
            ("link linkat rename renameat renameat2", _link_or_rename),
            ("connect", _connect),
            ("getcwd", lambda *_: None),
        ]
        for name in names.split()
    }
