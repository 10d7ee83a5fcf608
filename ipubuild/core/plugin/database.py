"""doit's record of ordinary tasks. With doit's own, a killed or overlapping run can fail the next one.

doit imports this on every run of every project in the environment, so it stays tiny.
"""

import os
from pathlib import Path
from typing import Any


class Database:
    desc = "JSON, merged and replaced atomically"

    def __init__(self, name: str, codec: Any, module_name: str | None = None) -> None:
        self.name = name
        self._codec = codec
        self._path = Path(name).absolute()
        self._tasks = self._read()
        self._changed: set[str] = set()

    def get(self, task: str, field: str) -> Any:
        return self._tasks.get(task, {}).get(field)

    def set(self, task: str, field: str, value: Any) -> None:
        self._tasks.setdefault(task, {})[field] = value
        self._changed.add(task)

    def in_(self, task: str) -> bool:
        return task in self._tasks

    def remove(self, task: str) -> None:
        if self._tasks.pop(task, None):
            self._changed.add(task)

    def remove_all(self) -> None:
        for task in list(self._tasks):
            self.remove(task)

    def dump(self) -> None:
        changed = {task: self._tasks.get(task, {}) for task in self._changed}
        if _telling(self._read() | changed) == self._read():
            return
        from ipubuild.core.files import locked, write_atomically

        with locked(os.open(f"{self._path}.lock", os.O_WRONLY | os.O_CREAT, 0o666)):
            write_atomically(self._path, self._codec.encode(_telling(self._read() | changed)), durable=False)

    def _read(self) -> dict[str, dict[str, Any]]:
        try:
            return dict(self._codec.decode(self._path.read_text("utf-8")))
        except (FileNotFoundError, ValueError, TypeError):
            return {}


def _telling(tasks: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Leaves out tasks with no files, values or result, such as stages: doit learns nothing from those."""
    return {task: saved for task, saved in tasks.items() if any(map(saved.get, saved.keys() - {"checker:"}))}
