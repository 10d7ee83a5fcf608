"""Builds and judges one commit, in a copy and through the cache."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ipubuild.core.changes import BySource
from ipubuild.core.errors import BuildError
from ipubuild.core.tasks.checks import bases
from ipubuild.core.tasks.checks.rebuild.revision import exported
from ipubuild.core.tasks.checks.rebuild.second_build import Failed, Rows
from ipubuild.core.tasks.context import Context


class Trial:
    """It builds the files at once, and runs no verdict that they do not need until it is asked to."""

    def __init__(self, context: Context, commit: str, closing: ExitStack) -> None:
        self._context, self._built = context, bases.Build({})
        self.digests: dict[str, str] | None = None  # Of the delivered files, if they could be built.
        self.rows: Rows = {}
        self.fault: BuildError | None = None  # If there are no files, or a verdict could not be had.
        self.stages_run = 0
        try:
            self._revision = closing.enter_context(exported(context, commit))
            self._built = bases.build_at(context, self._revision, context.target, [])
        except BuildError as error:
            self.fault = error
            self._note(error.rows if isinstance(error, Failed) else {})
        else:
            self.digests = {
                name: bases.digest_at(context.engine, path) for name, path in self._built.files.items()
            }
            self._note(self._built.rows or {})

    def judge(self, figure: str | None = None) -> None:
        """Runs the verdicts that have no result, or only those that may give a figure."""
        target = self._context.target
        try:
            self._note(self._revision.judge(target.name, bases.variables_of(self._context, target), figure))
        except Failed as error:
            self._note(error.rows)
            self.fault = error if self._reasons() or not self.failed() else None

    def failed(self) -> dict[str, str]:
        """Returns the key of each verdict that failed, by its name."""
        return {name: row["key"] for name, row in self.rows.items() if row.get("passed") is False}

    def figures(self, with_verdicts: bool = True) -> BySource:
        rows = {name: row for name, row in self.rows.items() if with_verdicts or "passed" not in row}
        return bases.measured(self._context, self._context.target, self._built._replace(rows=rows))

    def cause(self) -> str:
        """Says in a line what went wrong."""
        failures = [f"{name} failed" for name in self.failed()]
        return [*self._reasons(), *failures, str(self.fault).splitlines()[-1]][0]

    def _reasons(self) -> list[str]:
        return [row["reason"].partition("\n")[0] for row in self.rows.values() if row["outcome"] == "failed"]

    def _note(self, rows: Rows) -> None:
        self.rows = self.rows | rows
        self.stages_run += sum(row["outcome"] in ("ran", "failed") for row in rows.values())


class Builder:
    def __init__(self, context: Context) -> None:
        self._context, self.builds, self.stages_run = context, 0, 0

    @contextmanager
    def opened(self, commit: str) -> Iterator[Trial]:
        with ExitStack() as closing:
            trial = Trial(self._context, commit, closing)
            try:
                yield trial
            finally:
                self.builds += 1
                self.stages_run += trial.stages_run
