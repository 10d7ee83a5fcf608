"""The two things that a bisection can ask of a commit. A commit with no findings is good."""

from ipubuild.core.changes import BySource
from ipubuild.core.errors import BuildError, listed
from ipubuild.core.tasks.checks import bounds, figures, lock, lock_file
from ipubuild.core.tasks.context import Context
from ipubuild.core.tasks.history.trial import Trial

MOST = 8


class Skip(Exception):
    """The commit can be called neither good nor bad."""


class Changed:
    text = "changed the bytes or failed a verdict"

    def __init__(self, good: Trial) -> None:
        self._good, self._digests, self._is_judged = good, _require_built(good), False

    def findings(self, trial: Trial) -> list[str]:
        """Changed bytes settle it with no need of the device."""
        if trial.digests is None:
            if failed := trial.failed():
                return [f"failed: {listed([*failed], MOST)}"]
            raise Skip(f"it does not build: {trial.cause()}")
        if files := lock_file.changed(self._digests, trial.digests):
            return [f"changed: {listed(files, MOST)}"]
        trial.judge()
        if trial.failed() and not self._is_judged:
            _require_judged(self._good)
            self._is_judged = True
        known = self._good.failed()
        if new := [
            name for name, key in trial.failed().items() if name not in known and key not in known.values()
        ]:
            return [f"failed: {listed(new, MOST)}"]
        if trial.fault:
            raise Skip(f"a verdict could not be had: {trial.cause()}")
        return []

    def remarks(self) -> list[str]:
        failed = listed([*self._good.failed()], MOST)
        return [f"These fail at the good commit already, and were left out: {failed}."] if failed else []


class Worse:
    def __init__(self, context: Context, good: Trial, name: str, bound: bounds.Bound) -> None:
        self._name, self.text = name, f"made {name} worse"
        self._bounds = {name: bound._replace(limit=None)}
        _require_built(good)
        # If no verdict gives it, the device is left alone.
        target, made = context.target, self._only(good.figures(with_verdicts=False))
        locked = lock.found_in(context.root, context, target)
        declaring = [stage for stage in figures.givers(context, target, False) if name in stage.figures]
        today = {*made, *(figures.source_of(stage.name, target.name) for stage in declaring)}
        today.update(self._only(locked.figures) if locked else ())
        self._judges = not made or today != made.keys()
        if self._judges:
            _require_judged(good, name)
        self._before = self._only(good.figures())
        if not self._before:
            raise BuildError(
                f"The good commit gives no {name}. `doit history:{target.name}` shows which commits do."
            )
        self._unpaired = self._strangers(today)

    def findings(self, trial: Trial) -> list[str]:
        if trial.digests is None:
            raise Skip(f"it does not build: {trial.cause()}")
        now = self._only(trial.figures())
        if self._judges and self._before.keys() - now.keys():
            trial.judge(self._name)
            now = self._only(trial.figures())
        gone = self._before.keys() - now.keys()
        is_partial = gone and (trial.fault or trial.failed())
        strangers = now.keys() - self._before.keys() if is_partial else self._strangers({*now})
        self._unpaired |= strangers
        now = {source: now[source] for source in now if source not in strangers}
        if worse := bounds.breaches(self._bounds, now, self._before):
            return [each.text for each in worse]
        if is_partial:
            raise Skip(f"{listed(sorted(gone), 1)} gave no {self._name}: {trial.cause()}")
        if not now:
            raise Skip(f"no stage that gives {self._name} at the good commit gives it here")
        return []

    def remarks(self) -> list[str]:
        names = listed(sorted(self._unpaired), MOST)
        return (
            [f"These give no {self._name} at the good commit, and were left out: {names}."] if names else []
        )

    def _strangers(self, sources: set[str]) -> set[str]:
        """Returns those that the good commit lacks, unless as many have gone, which looks like a renaming."""
        return set() if len(sources) == len(self._before) else sources - self._before.keys()

    def _only(self, found: BySource) -> BySource:
        return {source: values for source, values in found.items() if self._name in values}


def _require_built(good: Trial) -> dict[str, str]:
    if good.digests is None:
        raise BuildError(f"The good commit cannot be built. {good.fault}")
    return good.digests


def _require_judged(good: Trial, figure: str | None = None) -> None:
    good.judge(figure)
    if good.fault:
        raise BuildError(f"A verdict of the good commit could not be had. {good.fault}")
