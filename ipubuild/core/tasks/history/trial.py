"""Builds and judges one commit, in a copy and through the cache."""

from contextlib import ExitStack
from typing import NamedTuple

from ipubuild.core.changes import BySource
from ipubuild.core.errors import BuildError
from ipubuild.core.tasks.checks import bases
from ipubuild.core.tasks.checks.rebuild.revision import exported
from ipubuild.core.tasks.checks.rebuild.second_build import Failed, Rows
from ipubuild.core.tasks.context import Context


class Trial(NamedTuple):
    digests: dict[str, str] | None  # Of the delivered files, if they could be built.
    figures: BySource
    failed: set[str]  # Verdicts.
    stages_run: int
    fault: str = ""  # The whole error, if there are no files or a verdict could not be had.
    cause: str = ""  # The same, in a line.


class Attempt:
    def __init__(self, context: Context, commit: str) -> None:
        self._context, self._commit, self._closing = context, commit, ExitStack()

    def build(self) -> Trial:
        """Runs no verdict that the files do not need."""
        context = self._context
        try:
            self._revision = self._closing.enter_context(exported(context, self._commit))
            self._built = built = bases.build_at(context, self._revision, context.target, [])
        except BuildError as error:
            rows = error.rows if isinstance(error, Failed) else {}
            return Trial(None, {}, _failed(rows), _count_run(rows), str(error), _cause(error, rows))
        digests = {name: bases.digest_at(context.engine, path) for name, path in built.files.items()}
        return self._trial(built.rows or {}, digests)

    def judge(self, built: Trial) -> Trial:
        """Runs the verdicts that have no result."""
        context, target, fault = self._context, self._context.target, None
        try:
            rows = self._revision.judge(target.name, bases.variables_of(context, target))
        except Failed as error:
            rows = error.rows
            is_only_verdicts = _failed(rows) and all(row["outcome"] != "failed" for row in rows.values())
            fault = None if is_only_verdicts else error
        found = self._trial(rows, built.digests)
        found = found._replace(stages_run=built.stages_run + found.stages_run)
        return found._replace(fault=str(fault), cause=_cause(fault, rows)) if fault else found

    def close(self) -> None:
        self._closing.close()

    def _trial(self, rows: Rows, digests: dict[str, str] | None) -> Trial:
        figures = bases.measured(self._context, self._context.target, self._built._replace(rows=rows))
        return Trial(digests, figures, _failed(rows), _count_run(rows))


def _failed(rows: Rows) -> set[str]:
    return {name for name, row in rows.items() if row.get("passed") is False}


def _count_run(rows: Rows) -> int:
    return sum(row["outcome"] in ("ran", "failed") for row in rows.values())


def _cause(error: BuildError, rows: Rows) -> str:
    reasons = [row["reason"].partition("\n")[0] for row in rows.values() if row["outcome"] == "failed"]
    return str(
        [*reasons, *(f"{name} failed" for name in sorted(_failed(rows))), str(error).splitlines()[-1]][0]
    )
