"""The stages that an edit cannot have reached, so that a build need not key them.

A snapshot has the key and the outputs of each stage. If all that has changed since is some stages' own input
files, only those stages and their readers can have other keys.
"""

from collections.abc import Container, Iterable, Mapping
from typing import Any

from ipubuild.core.declare.stage import Node, Stage
from ipubuild.core.events import Done
from ipubuild.core.store.blob import Key, Tree, tree_from_json, tree_to_json

Saved = Mapping[str, list[Any]]  # By a stage's name: its row in a no-op's report, and its outputs.


def saved_form(done: Done) -> list[Any]:
    return [done.as_kept().row(), tree_to_json(done.outputs, with_inline=False)]


class Standing:
    def __init__(self, unedited: Saved) -> None:
        self._unedited = unedited
        self._stages: dict[Node, list[Any]] = {}

    def __contains__(self, node: object) -> bool:
        return node in self._stages

    def __bool__(self) -> bool:
        return bool(self._stages)

    def admit(self, node: Node, needs: Iterable[Node]) -> bool:
        """Says whether a node stands. Offer each after its needs, and offer no member of a family.

        A verdict never does, as each build repeats it.
        """
        is_unedited = isinstance(node, Stage) and not node.is_verdict and node.name in self._unedited
        if is_unedited and all(map(self.__contains__, needs)):
            self._stages[node] = self._unedited[node.name]
        return node in self._stages

    def key(self, node: Node) -> Key | None:
        return saved[0]["key"] if (saved := self._stages.get(node)) else None

    def outputs(self, node: Node) -> "Tree | None":
        """They tell whether a delivered file is current, and lack the bytes of small ones."""
        return tree_from_json(saved[1]) if (saved := self._stages.get(node)) else None

    def keys(self) -> Iterable[Key]:
        return (row["key"] for row, _ in self._stages.values())

    def saved(self, but: Container[Node]) -> Saved:
        return {node.name: saved for node, saved in self._stages.items() if node not in but}

    def clear(self) -> None:
        """From now on, every stage is keyed."""
        self._unedited, self._stages = {}, {}
