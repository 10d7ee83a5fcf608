"""Every decision of planning goes through here, which validates a recipe and gives it one identity."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, TypeVar

from attrs import frozen

from ipubuild.core.errors import BuildError, suggestion
from ipubuild.ipu.compiler.mid.layout import OwnerMap
from ipubuild.ipu.compiler.plan.recipe import Path, Recipe, shown

T = TypeVar("T")


class RecipeError(BuildError):
    def __init__(self, path: Path, complaint: str) -> None:
        super().__init__(f"{shown(path)} {complaint}")
        self.path = path


@frozen
class Decision:
    """`operation` is the operator that it belongs to, if any. `others` are worth a search's while.

    `leaner` are worth it only if the program does not fit.
    """

    operation: str
    value: Any
    default: Any
    others: tuple[Any, ...]
    leaner: tuple[Any, ...] = ()


class Choices:
    def __init__(self, recipe: Recipe, tiles: int) -> None:
        self.asked = dict(recipe.entries)
        self.made: dict[Path, Decision] = {}
        self._tiles = tiles

    def pick(
        self, path: Path, operation: str, default: T, options: Sequence[T] = (), leaner: Sequence[T] = ()
    ) -> T:
        value: T = self.asked.get(path, default)
        others, lean = (tuple(option for option in each if option != value) for each in (options, leaner))
        self.made[path] = Decision(operation, value, default, others, lean)
        return value

    def rewrite(self, path: Path, operation: str, default: bool, removed: Iterable[Path | str]) -> bool:
        """Whether to make a rewrite. Unless it says so, a recipe that names what that removes does not."""
        groups = self.asked.get(("reduction_groups",), ())
        named = {*self.asked, *chain(*self.asked), *chain(*groups)}
        if not named.isdisjoint(removed):
            self.asked.setdefault(path, False)
        return self.pick(path, operation, default, (True, False))

    def owners(self, path: Path, operation: str, default: OwnerMap) -> OwnerMap:
        if path in self.asked:
            if fault := self.asked[path].fault(1, self._tiles):
                raise RecipeError(path, f"is not an owner map: {fault}.")
            self.asked[path] = self.asked[path].normalised(self._tiles)
        return self.pick(path, operation, default)

    def count(
        self, path: Path, operation: str, default: T, options: Sequence[T] = (), leaner: Sequence[T] = ()
    ) -> T:
        value = self.pick(path, operation, default, options, leaner)
        if isinstance(value, int) and value < 0:
            raise RecipeError(path, f"is {value}, and cannot be negative.")
        return value

    def normalised(self) -> Recipe:
        """The entries that this program uses and that differ from their defaults."""
        return Recipe().edited(
            {path: made.value for path, made in self.made.items() if made.value != made.default}
        )

    def unused(self) -> list[Path]:
        return sorted(self.asked.keys() - self.made.keys())

    def refuse_unused(self) -> None:
        for path in self.unused():
            at = 2 if path[0] in ("cast_storage", "owners") else 1
            names = {known[at] for known in self.made if known[:at] == path[:at] and len(known) > at}
            if path[at] in names:
                keys = {known[-1] for known in self.made if known[:-1] == path[:-1]}
                raise RecipeError(
                    path, f"does not apply to this operator's plan. {suggestion(path[-1], keys)}"
                )
            complaint = "names nothing in this program (the sites task lists what there is)."
            raise RecipeError(path[: at + 1], f"{complaint} {suggestion(path[at], names)}")
