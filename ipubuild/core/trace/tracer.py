"""The tracer: it notes what each stopped call is about to look at, and lets the call go on."""

import copy
import errno
import os
import re
import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from ipubuild.core import threads
from ipubuild.core.places import PLACE, PLACE_PREFIX
from ipubuild.core.trace import calls, disks, messages, seccomp, signals
from ipubuild.core.trace.accesses import MISSING, PROCESSOR, Accesses, Status
from ipubuild.core.trace.calls import Operand
from ipubuild.core.trace.interpreters import interpreter_of
from ipubuild.core.trace.paths import MOST_LINKS, Paths
from ipubuild.core.trace.seccomp import Arguments
from ipubuild.core.trace.sockets import Sockets, unix_name

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _AT_SYMLINK_FOLLOW, _RENAME_EXCHANGE = -100, 0x100, 0x400, 2
_RESOLVE_IN_ROOT = 0x10
_MESSAGE_HEADER = 64  # Bytes in a `struct mmsghdr`.
# Such as -march=native, -C target-cpu=native, --cpu host and -xHost.
_NATIVE = re.compile(rb"(?:arch|tune|cpu|cpu[-_]features|mattr)[= ]['\"]?(?:native|host)\b|-xhost\b", re.I)

Handler = Callable[[int, Arguments], None]  # It is given the thread that makes the call.


class Unknown(Exception):
    """The stage did something that may have read what the trace does not show."""


@cache
def filter_and_call() -> tuple[bytes, int]:
    """Returns the arguments of `seccomp.install`."""
    machine, watched = os.uname().machine, Tracer("", ()).handlers()
    return seccomp.program(machine, watched, signals.WATCHED), _numbers()["seccomp"]


@cache
def absence() -> str:
    """Says why this process's stages can have no tracer. A thread tries the filter, which goes with it."""
    if why := seccomp.unsupported():
        return why
    refusals, arguments = list[str](), filter_and_call()

    def attempt() -> None:
        try:
            os.close(seccomp.install(*arguments))
        except OSError as error:
            is_taken = error.errno == errno.EBUSY
            refusals.append(
                "the build itself is being traced" if is_taken else f"seccomp says: {error.strerror}"
            )

    (thread := threading.Thread(target=attempt)).start()
    thread.join()
    return "".join(refusals)


@cache
def _numbers() -> dict[str, int]:
    return seccomp.numbers(os.uname().machine)


class Tracer:
    def __init__(self, place: str, ignored: Sequence[str], is_mounted: bool = False) -> None:
        self.is_displaced = False  # Whether it stopped the stage, which must not run on a mount.
        self._found, self._is_mounted = Accesses(), is_mounted
        self._paths, self._memory = Paths(self._found, place, ignored), seccomp.Memory()
        self._sockets = Sockets(self._paths)
        self._base, _, self._name = place.rpartition("/")
        self._first, self._is_of_first = 0, dict[int, bool]()  # By thread.
        self._listener: seccomp.Listener | None = None
        self._paused: set[int] = set()
        self._plain_folders: set[bytes] = set()
        self._signals, self._is_nested = signals.Signals(self._memory), False
        self._noting, self._is_finished = threading.Lock(), False

    def start(self, listener: int, first: int) -> None:
        """Answers calls in a thread. `first` is the id of the stage's first process."""
        self._first, self._listener = first, seccomp.Listener(listener)
        threads.start(partial(self._answer, self._listener))

    def finish(self) -> Accesses:
        """Returns what it saw. The stage's processes must have gone."""
        with self._noting:
            self._is_finished = True
        found = self._found
        found.servers |= self._sockets.others()
        if self._listener and self._listener.was_interrupted and (name := self._signals.interrupting()):
            found.doubt = found.doubt or f"{name} may have made a call on a file fail"
        return found

    def handlers(self) -> dict[str, Handler]:
        paths = self._paths
        simple: list[tuple[dict[str, Operand], Callable[[str, Status], object]]] = [
            (calls.EXAMINING, paths.examine),
            (calls.MODIFYING, paths.write),
            (calls.CREATING, paths.create),
            (calls.MAKING_A_LINK, paths.make_link),
            (calls.MAKING_A_FOLDER, paths.make_folder),
            (calls.REMOVING, self._remove),
        ]
        return {
            **{
                name: partial(self._note, note, each)
                for table, note in simple
                for name, each in table.items()
            },
            **{name: partial(self._open, name, each) for name, each in calls.OPENING.items()},
            **{name: partial(self._run, each) for name, each in calls.RUNNING.items()},
            **{name: partial(self._link, name, *both) for name, both in calls.LINKING.items()},
            **{name: partial(self._rename, name, *both) for name, both in calls.RENAMING.items()},
            **dict.fromkeys(calls.LISTING, self._list),
            **{name: partial(_refuse, f"it called {name}") for name in calls.HIDING},
            **{name: partial(self._ask_time, calls.EXAMINING[name]) for name in calls.TIMING},
            **{name: partial(self._read_link, calls.EXAMINING[name]) for name in ("readlink", "readlinkat")},
            "listen": lambda thread, given: self._sockets.listen(thread, _descriptor(given[0])),
            "bind": self._bind,
            "connect": lambda thread, given: self._reach(thread, given[0], given[1], given[2]),
            "sendto": lambda thread, given: self._reach(thread, given[0], given[4], given[5]),
            "sendmsg": lambda thread, given: self._send(thread, given[0], given[1], 1),
            "sendmmsg": lambda thread, given: self._send(thread, given[0], given[1], given[2] & 0xFFFF),
            "rt_sigaction": self._signals.handle,
            **{name: partial(self._signals.send, at) for name, at in seccomp.SENDING.items()},
        }

    def _answer(self, listener: seccomp.Listener) -> None:
        numbers, ours = _numbers(), seccomp.ARCHITECTURES[os.uname().machine][1]
        handlers = {numbers[name]: handle for name, handle in self.handlers().items() if name in numbers}
        for identity, thread, number, architecture, arguments in listener.calls():
            doubt = ""
            with self._noting:
                if self._is_finished:
                    return
                try:
                    if architecture != ours:
                        raise Unknown("it ran code for another architecture")
                    if not (handle := handlers.get(number)):
                        raise Unknown(f"it made system call {number}, which ipubuild does not know")
                    handle(thread, arguments)
                except Exception as error:  # Whatever went wrong, the stage must not be left waiting.
                    doubt = _doubt(error)
                if self.is_displaced:  # No more of its calls may go on.
                    for process in thread, self._first:
                        with suppress(ProcessLookupError):
                            os.kill(process, signal.SIGKILL)
                elif listener.resume(identity) and doubt:
                    self._found.doubt = self._found.doubt or doubt

    def _note(
        self, note: Callable[[str, Status], object], operand: Operand, thread: int, given: Arguments
    ) -> None:
        if path := self._path(thread, given, operand):
            note(*self._paths.resolve(thread, path, _follows(operand, given)))

    def _remove(self, real: str, status: Status) -> None:
        """A tool that fills the disk tidies up, and only now is that sure to show."""
        self._found.filled = self._found.filled or disks.full_among([real], disks.NEARLY_FULL)
        self._paths.remove(real, status)

    def _ask_time(self, operand: Operand, thread: int, given: Arguments) -> None:
        if path := self._path(thread, given, operand):
            real, status = self._paths.resolve(thread, path, _follows(operand, given))
            if self._paths.examine(real, status) and status[0] == "file":
                self._found.compared.setdefault(thread, set()).add(real)

    def _read_link(self, operand: Operand, thread: int, given: Arguments) -> None:
        """`realpath` asks about every folder above a file, so a compiler repeats these by the thousand."""
        raw = self._memory.string(thread, given[operand.path])
        if raw not in self._plain_folders and (path := self._absolute(thread, given, operand, raw)):
            real, status = self._paths.resolve(thread, path, follows=False)
            self._paths.examine(real, status)
            if status[0] == "folder" and raw[:1] == b"/" and not self._paths.is_made(real):
                self._plain_folders.add(raw)

    def _open(self, name: str, operand: Operand, thread: int, given: Arguments) -> None:
        if not (path := self._path(thread, given, operand)):
            return
        paths, flags = self._paths, self._open_flags(name, thread, given[operand.path + 1])
        is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        real, status = paths.resolve(thread, path, not (flags & os.O_NOFOLLOW or is_exclusive))
        if flags & os.O_PATH or flags & os.O_TMPFILE == os.O_TMPFILE:
            paths.examine(real, status)
            return
        if is_exclusive:
            paths.create(real, status, is_temporary=given[operand.path + 2] & 0o777 == 0o600)
        elif flags & (os.O_TRUNC | os.O_WRONLY) and (flags & os.O_CREAT or status != MISSING):
            paths.write(real, status, is_whole=bool(flags & os.O_TRUNC))
        else:
            (paths.open_or_create if flags & os.O_CREAT else paths.read)(real, status)
            if flags & (os.O_CREAT | os.O_RDWR):
                paths.write(real, status)
        if ".so" in (file := path[path.rfind("/") + 1 :]):
            self._found.libraries.add(file)
        elif real == "/proc/cpuinfo":
            self._found.facts.add(PROCESSOR)
        self._note_opener(thread, real)
        if thread in self._found.compared:
            self._found.compared[thread].discard(real)

    def _open_flags(self, name: str, thread: int, argument: int) -> int:
        if name == "creat":
            return os.O_CREAT | os.O_WRONLY | os.O_TRUNC
        if name != "openat2":
            return argument
        flags, _, resolving = self._memory.words(thread, argument, 3)
        if resolving & _RESOLVE_IN_ROOT:
            raise Unknown("it opened a path under another root")
        return flags

    def _note_opener(self, thread: int, real: str) -> None:
        if thread not in self._is_of_first:
            self._is_of_first[thread] = os.access(f"/proc/{self._first}/task/{thread}", os.F_OK)
        if self._is_of_first[thread]:
            self._found.opened_itself.add(real)

    def _run(self, operand: Operand, thread: int, given: Arguments) -> None:
        path = self._path(thread, given, operand) or _folder(thread, given, operand.folder)
        for _ in range(MOST_LINKS):
            real, status = self._paths.resolve(thread, path, follows=True)
            self._paths.read(real, status)
            if status[0] != "file" or not os.access(real, os.X_OK):
                return
            self._found.started.add(real)
            if (interpreter := interpreter_of(real)) is None:
                raise Unknown(f"it ran {real}, which is for another architecture")
            if not interpreter:
                break
            if self._paths.is_own(real) and (ours := self._in_our_place(interpreter)) != interpreter:
                _edit_script(real, interpreter, interpreter := ours)
            path = os.path.join(_folder(thread, given, None), interpreter)  # noqa: PTH118
        if PROCESSOR not in self._found.facts and _NATIVE.search(
            self._words(thread, given[operand.path + 1])
        ):
            self._found.facts.add(PROCESSOR)

    def _words(self, thread: int, address: int) -> bytes:
        """Returns a program's arguments, with the content of each `@file` in place of its name."""
        words: list[bytes] = []
        while address and (pointer := self._memory.words(thread, address + 8 * len(words), 1)[0]):
            words.append(word := self._memory.string(thread, pointer))
            if word[:1] == b"@":
                with suppress(OSError):
                    file = Path(f"/proc/{thread}/cwd", os.fsdecode(word[1:]))
                    words[-1] = file.read_bytes() if file.is_file() else word
        return b" ".join(words)

    def _list(self, thread: int, given: Arguments) -> None:
        if thread not in self._paused and (folder := _folder(thread, given, 0)).startswith("/"):
            self._paths.list(folder)

    def _link(self, name: str, old: Operand, new: Operand, thread: int, given: Arguments) -> None:
        paths, status = self._paths, MISSING
        if path := self._path(thread, given, old):
            real, status = paths.resolve(
                thread, path, name == "linkat" and bool(given[4] & _AT_SYMLINK_FOLLOW)
            )
            paths.link_to(real, status)
            self._note_opener(thread, real)
        self._note(paths.make_link if status[0] == "link" else paths.create, new, thread, given)

    def _rename(self, name: str, old: Operand, new: Operand, thread: int, given: Arguments) -> None:
        flags, paths = given[4] & 0xFF if name == "renameat2" else 0, self._paths
        if not all(names := [self._path(thread, given, operand) for operand in (old, new)]):
            return
        source, destination = both = [paths.resolve(thread, each, follows=False) for each in names]
        for real, status in both if flags & _RENAME_EXCHANGE else [source]:
            paths.remove(real, status, is_moved=True)
        (paths.create if flags else partial(paths.write, is_whole=True))(*destination)
        if any(status[0] in ("link", "folder") for _, status in both):
            paths.redirect(source[0])
            paths.redirect(destination[0])

    def _bind(self, thread: int, given: Arguments) -> None:
        address = self._address(thread, given[1], given[2])
        self._sockets.bind(thread, _descriptor(given[0]), address)
        if (name := unix_name(address)) and name[0] != "@":
            self._paths.create(*self._socket_file(thread, name))

    def _reach(self, thread: int, socket: int, pointer: int, size: int) -> None:
        if pointer and size & 0xFFFF:
            self._sockets.listen(thread, _descriptor(socket))  # A datagram's answer will be sent to it.
            address = self._address(thread, pointer, size)
            is_local = self._sockets.reach(thread, address, lambda name: self._socket_file(thread, name)[0])
            # Docker, for one, would find another build's files at the place.
            self.is_displaced |= is_local and self._is_mounted

    def _send(self, thread: int, socket: int, headers: int, count: int) -> None:
        for index in range(count):
            self._reach(thread, socket, *self._memory.words(thread, headers + index * _MESSAGE_HEADER, 2))

    def _address(self, thread: int, pointer: int, size: int) -> bytes:
        return self._memory.read(thread, pointer, min(size & 0xFFFF, 128))

    def _socket_file(self, thread: int, name: str) -> tuple[str, Status]:
        return self._paths.resolve(thread, os.path.join(_folder(thread, [], None), name), follows=True)  # noqa: PTH118

    def _path(self, thread: int, given: Arguments, operand: Operand) -> str:
        """Returns it made absolute. A call with none is about a descriptor, which was noted when opened."""
        address = given[operand.path]
        return self._absolute(thread, given, operand, self._memory.string(thread, address)) if address else ""

    def _absolute(self, thread: int, given: Arguments, operand: Operand, raw: bytes) -> str:
        if not raw:
            return ""
        if (path := os.fsdecode(raw)).startswith(messages.PREFIX):
            self._hear(thread, path.removeprefix(messages.PREFIX))
            return ""
        if PLACE_PREFIX in path and (ours := self._in_our_place(path)) != path:
            # It is as long, so it is corrected where it lies.
            self._memory.write(thread, given[operand.path], os.fsencode(path := ours))
        if thread in self._paused:
            return ""
        return path if path[0] == "/" else f"{_folder(thread, given, operand.folder)}/{path}"

    def _in_our_place(self, path: str) -> str:
        """Makes another stage's place mean this one's, as when a precompiled header names its source."""
        start = f"{self._base}/" if path[0] == "/" else ""
        named = PLACE.match(path, len(start)) if path.startswith(start) and not self._is_nested else None
        return start + self._name + path[named.end() :] if named else path

    def _hear(self, thread: int, message: str) -> None:
        if self._is_nested:  # The inner build's stages speak of their own keys.
            return
        if message == messages.PAUSE:
            self._paused.add(thread)
        elif message == messages.RESUME:
            self._paused.discard(thread)
        elif message == messages.IMPORTED:
            self._found.servers |= self._sockets.others()
            self._found.on_import = copy.deepcopy(self._found)
        elif message == messages.USES_PLACE:
            self._found.used_its_place = True
        elif message == messages.NESTED:
            self._is_nested = True
        else:
            self._found.facts.add(message)


def _follows(operand: Operand, given: Arguments) -> bool:
    return operand.follows if operand.flags is None else not given[operand.flags] & _AT_SYMLINK_NOFOLLOW


def _descriptor(argument: int) -> int:
    """An `int` fills only the lower half of its register."""
    return (argument + 2**31) % 2**32 - 2**31


def _folder(thread: int, given: Arguments, position: int | None) -> str:
    descriptor = _AT_FDCWD if position is None else _descriptor(given[position])
    link = f"/proc/{thread}/cwd" if descriptor == _AT_FDCWD else f"/proc/{thread}/fd/{descriptor}"
    folder = os.readlink(link)  # noqa: PTH115
    return folder if folder[0] == "/" else link


def _edit_script(script: str, old: str, new: str) -> None:
    """The kernel reads a `#!` line itself, so it is corrected in the stage's own copy of the file."""
    before = os.stat(script)  # noqa: PTH116
    with Path(script).open("r+b") as file:
        os.pwrite(file.fileno(), os.fsencode(new), file.read(4096).index(os.fsencode(old)))
    os.utime(script, ns=(before.st_atime_ns, before.st_mtime_ns))


def _refuse(why: str, *_: object) -> None:
    raise Unknown(why)


def _doubt(error: Exception) -> str:
    """A call with a bad address or descriptor fails, and so reads nothing."""
    if isinstance(error, OSError) and error.errno in (errno.EFAULT, errno.ENOENT):
        return ""
    if isinstance(error, PermissionError):
        return "one of its processes or programs may not be inspected"
    return str(error) if isinstance(error, Unknown) else f"one of its calls could not be followed ({error})"
