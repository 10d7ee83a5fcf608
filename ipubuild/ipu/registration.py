"""All that the core is told about the IPU compiler."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ipubuild.core.declare.compiler import Chart, Compiler
from ipubuild.core.declare.stage import Stage
from ipubuild.core.declare.target import Target
from ipubuild.core.errors import BuildError
from ipubuild.ipu import VARIANTS
from ipubuild.ipu.requirements import is_installed, require


def compiler() -> Compiler:
    return Ipu() if is_installed() else _Absent()


class _Absent(Compiler):
    """Stands in where only the core is installed, to say what a model rule needs."""

    def target(self, name: str, rule: dict[str, Any], root: Path, given: Mapping[str, str]) -> None:
        require(f"rules/{name}.toml has no [stage.NAME] tables. If it is a model rule, it")


class Ipu(Compiler):
    """A command may write a file with this suffix in a format of its own, so none has to be a package."""

    suffix = ".ipupkg"
    variants = VARIANTS

    def target(self, name: str, rule: dict[str, Any], root: Path, given: Mapping[str, str]) -> Target:
        from ipubuild.ipu.rules import model

        return model.target(name, rule, root, given)

    def figures(self, file: Path) -> dict[str, int]:
        from ipubuild.ipu.package import diff, read

        with suppress(BuildError):
            return diff.figures(read.read(file))
        return {}

    def compare_files(self, a: Path, b: Path) -> list[str]:
        from ipubuild.ipu.package import diff

        with suppress(BuildError):
            return diff.diff(a, b)
        return []

    def compare_values(self, stage: Stage, output: str, a: bytes, b: bytes) -> list[str]:
        from ipubuild.ipu.tasks import dump

        return dump.compare(stage, output, a, b)

    def chart(self, context: Any, file: Path) -> Chart | None:
        from ipubuild.ipu.charts import sections

        return sections.of_package(context, file)

    def chart_failure(self, facts: Mapping[str, Any]) -> str:
        from ipubuild.ipu.charts import sections

        return sections.rendered("shortage.html", short=facts)
