"""Applies a recipe to the decisions of a pass, and notes what else could be chosen."""

from collections.abc import Mapping, Sequence
from itertools import chain
from types import MappingProxyType
from typing import Any, TypeVar

from attrs import frozen

from ipubuild.core.errors import BuildError
from ipubuild.ipu.compiler.mid.layout import OwnerMap
from ipubuild.ipu.compiler.plan.recipe import Path, Recipe, Site, shown, site_in

T = TypeVar("T")
_OF_A_KERNEL = ("grid", "paired", "passes", "key_block")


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
    """Each pass has its own. `asked` has the recipe's entries, and `made` the decisions of this pass."""

    def __init__(self, recipe: Recipe, tiles: int) -> None:
        self.recipe, self.asked = recipe, MappingProxyType(dict(recipe.entries))
        self.made: dict[Path, Decision] = {}
        self._tiles = tiles
        sites = [*filter(None, map(site_in, self.asked)), *chain(*self.asked.get(("reduction_groups",), ()))]
        self._roles: dict[str, set[tuple[str, ...]]] = {}
        for site in map(Site.of, sites):
            self._roles.setdefault(site.operation, set()).add(site.role)

    def pick(
        self, path: Path, operation: str, default: T, options: Sequence[T] = (), leaner: Sequence[T] = ()
    ) -> T:
        return self.decide(path, operation, self.asked.get(path, default), default, options, leaner)

    def decide(
        self,
        path: Path,
        operation: str,
        value: T,
        default: T,
        options: Sequence[T] = (),
        leaner: Sequence[T] = (),
    ) -> T:
        """Notes a value that may not be the one in the recipe. The recipe's normal form will have it."""
        others, lean = (tuple(option for option in each if option != value) for each in (options, leaner))
        self.made[path] = Decision(operation, value, default, others, lean)
        return value

    def rewrite(
        self, path: Path, operation: str, default: bool, is_named: bool, options: Sequence[bool] = ()
    ) -> bool:
        """Whether to make a rewrite. `is_named` says that the recipe names work which the default removes."""
        return self.decide(path, operation, self.asked.get(path, default != is_named), default, options)

    def fuses(self, operation: str, role: tuple[str, ...] = (), options: Sequence[bool] = ()) -> bool:
        """Whether the elementwise work of an operator, or of this part of it, runs in its reader's kernel."""
        name = "/".join([operation, *role])
        is_named = self.names_plan(name, "grid") or self.names_site(operation, *role)
        is_named |= self.is_open(operation)
        return self.rewrite(("plans", name, "fused"), operation, True, is_named, options)

    def is_open(self, operation: str) -> bool:
        """Whether the recipe wants an operator's result left where it is made, and so wants it made."""
        return bool(self.asked.get(("open_boundaries", operation)))

    def names_plan(self, name: str, *keys: str) -> bool:
        """Whether the recipe gives an operator or a part one of these keys, or else any that needs work."""
        return any(("plans", name, key) in self.asked for key in keys or _OF_A_KERNEL)

    def names_site(self, operation: str, *role: str) -> bool:
        """Whether the recipe names a site at or below this role, other than an output's copy."""
        named = self._roles.get(operation, ())
        return any(each[: len(role)] == role and each[0] != "output" for each in named)

    def names_sum(self, operation: str, *role: str) -> bool:
        """Whether the recipe names the sum of the product in this role, or its partials."""
        return any(self.names_site(operation, *role, each) for each in ("partials", "sum"))

    def owners(self, path: Path, operation: str, default: OwnerMap) -> OwnerMap:
        if path not in self.asked:
            return self.decide(path, operation, default, default)
        if fault := self.asked[path].fault(1, self._tiles):
            raise RecipeError(path, f"is not an owner map: {fault}.")
        owners: OwnerMap = self.asked[path].normalised(self._tiles)
        return self.decide(path, operation, owners, default)

    def domain(self, operation: str) -> OwnerMap:
        """The tiles on which an operator works."""
        return self.owners(("owners", "operators", operation), operation, OwnerMap())

    def count(
        self, path: Path, operation: str, default: T, options: Sequence[T] = (), leaner: Sequence[T] = ()
    ) -> T:
        value = self.pick(path, operation, default, options, leaner)
        if isinstance(value, int) and value < 0:
            raise RecipeError(path, f"is {value}, and cannot be negative.")
        return value


def normal_form(decisions: Mapping[Path, Decision]) -> Recipe:
    """The entries that a program uses and that differ from their defaults."""
    return Recipe().edited(
        {path: made.value for path, made in decisions.items() if made.value != made.default}
    )
