"""The system calls that the tracer stops, and where each has its paths."""

from typing import NamedTuple


class Operand(NamedTuple):
    """A path among a call's arguments. Its fields, bar `follows`, are their positions."""

    path: int
    folder: int | None = None  # The descriptor at which a relative path starts, if not the current folder.
    follows: bool = True  # Whether a link at its end is followed.
    flags: int | None = None  # They may have AT_SYMLINK_NOFOLLOW.


_PATH, _LINK = Operand(0), Operand(0, follows=False)
_PATH_AT, _LINK_AT = Operand(1, 0), Operand(1, 0, follows=False)
_SECOND = Operand(1, follows=False)


def _flagged(flags: int) -> Operand:
    return Operand(1, 0, flags=flags)


EXAMINING = {
    **dict.fromkeys(["access", "chdir", "getxattr", "listxattr", "stat", "statfs"], _PATH),
    **dict.fromkeys(["lgetxattr", "llistxattr", "lstat", "readlink"], _LINK),
    **dict.fromkeys(["faccessat", "name_to_handle_at"], _PATH_AT),
    **dict.fromkeys(["getxattrat", "listxattrat", "statx"], _flagged(2)),
    **dict.fromkeys(["faccessat2", "newfstatat"], _flagged(3)),
    "file_getattr": _flagged(4),
    "inotify_add_watch": Operand(1),
    "readlinkat": _LINK_AT,
}
TIMING = ("lstat", "newfstatat", "stat", "statx")  # Those of them that tell a file's times.
MODIFYING = {
    **dict.fromkeys(["chmod", "chown", "removexattr", "setxattr", "truncate", "utime", "utimes"], _PATH),
    **dict.fromkeys(["lchown", "lremovexattr", "lsetxattr"], _LINK),
    **dict.fromkeys(["fchmodat", "futimesat"], _PATH_AT),
    **dict.fromkeys(["removexattrat", "setxattrat"], _flagged(2)),
    **dict.fromkeys(["fchmodat2", "utimensat"], _flagged(3)),
    **dict.fromkeys(["fchownat", "file_setattr"], _flagged(4)),
}
CREATING = {"mknod": _LINK, "mknodat": _LINK_AT}
MAKING_A_LINK = {"symlink": _SECOND, "symlinkat": Operand(2, 1, False)}
MAKING_A_FOLDER = {"mkdir": _LINK, "mkdirat": _LINK_AT}
REMOVING = {"rmdir": _LINK, "unlink": _LINK, "unlinkat": _LINK_AT}
OPENING = {"creat": _PATH, "open": _PATH, "openat": _PATH_AT, "openat2": _PATH_AT}
RUNNING = {"execve": _PATH, "execveat": _flagged(4)}
LISTING = ("getdents", "getdents64")
# These have an old path and a new one.
_BOTH, _BOTH_AT = (_LINK, _SECOND), (_LINK_AT, Operand(3, 2, False))
LINKING = {"link": _BOTH, "linkat": _BOTH_AT}
RENAMING = {"rename": _BOTH, "renameat": _BOTH_AT, "renameat2": _BOTH_AT}
# After these, a path may mean to the stage what it does not to the tracer, or a file is reached with none.
HIDING = (
    *("chroot", "fsmount", "mount", "move_mount", "open_tree", "open_tree_attr", "pivot_root", "setns"),
    *("umount2", "open_by_handle_at", "mq_open"),
)
