"""`bisect:T`: finds the commit that changed a target's bytes, failed a verdict or made a figure worse."""

from collections.abc import Callable, Mapping
from contextlib import closing
from itertools import pairwise

from ipubuild.core.changes import of_figure
from ipubuild.core.errors import BuildError, listed, prefixed, suggestion
from ipubuild.core.git import git
from ipubuild.core.tasks.checks import bounds, figures
from ipubuild.core.tasks.checks.lock_file import changed
from ipubuild.core.tasks.checks.rebuild.repository import commit_of
from ipubuild.core.tasks.context import Context
from ipubuild.core.tasks.history.trial import Attempt, Trial

MOST = 4


def run(context: Context) -> None:
    if not (name := context.variables.get("good")):
        raise BuildError(f"Say which commit was good: bisect:{context.target_name} good=REVISION.")
    with prefixed(f"good={name} is no git revision here"):
        good = commit_of(context.root, name)
    commits, bisection = [good, *_since(context, good, name)], _Bisection(context)
    context.say(f"Bisecting the {len(commits) - 1:,} commits since {name}. Uncommitted changes play no part.")
    bisection.start(good)
    first, suspects = first_bad(len(commits), lambda index: bisection.is_bad(commits[index]))
    skipped = [commits[index][:10] for index in suspects]
    context.say(f"Built {bisection.builds} commits, and ran {bisection.stages_run:,} stages.")
    if first is None:
        doubt = f" These could not be judged: {listed(skipped, 2 * MOST)}." if skipped else ""
        raise BuildError(f"No commit since {name} {bisection.question}.{doubt}")
    commit = commits[first]
    lines = [f"The first commit that {bisection.question} is {_title(context, commit)}"]
    lines += [f"  {line}" for line in bisection.findings[commit]]
    if skipped:
        lines.append(f"The cause may be in the skipped commits just before it: {listed(skipped, 2 * MOST)}.")
    context.say("\n".join([*lines, commit]))


def first_bad(count: int, is_bad: Callable[[int], bool | None]) -> tuple[int | None, list[int]]:
    """Returns the first bad index, if any, and the skipped ones just before it. Index 0 is known to be good.

    `is_bad` gives None to skip. The last is not taken to be bad: it is tried only if the search gets there.
    """
    good, bad, skipped = 0, count, list[int]()
    while True:
        skipped = sorted(index for index in skipped if good < index < bad)
        # The widest gap, as the neighbours of a commit that does not build are likely not to.
        low, high = max(pairwise([good, *skipped, bad]), key=lambda gap: gap[1] - gap[0])
        if high - low == 1:
            return bad if bad < count else None, skipped
        answer = is_bad(middle := (low + high) // 2)
        if answer is None:
            skipped.append(middle)
        else:
            good, bad = (good, middle) if answer else (middle, bad)


class _Bisection:
    def __init__(self, context: Context) -> None:
        self._context, self._target, self._figure = context, context.target, context.variables.get("figure")
        self.builds = self.stages_run = 0
        self.findings: dict[str, list[str]] = {}  # For each bad commit.
        self.question = f"changed the bytes of {self._target.name} or failed a verdict"
        self._good: Trial | None = None
        self._judges = True
        if (figure := self._figure) is not None:
            if figure not in (held := bounds.of(self._target)):
                raise BuildError(
                    f"The [figures] of {self._target.name} must say which way {figure} is better. "
                    f"{suggestion(figure, held)}"
                )
            self._bound, self.question = held[figure], f"made {figure} worse"
            givers = figures.givers(context, self._target, undeclared=True)
            self._judges = any(each.is_verdict and figure in (each.figures or [figure]) for each in givers)

    def start(self, commit: str) -> None:
        self._good = good = self._trial(commit)
        if good.digests is None or (good.fault and not self._figure):
            raise BuildError(f"The good commit cannot be built. {good.fault}")
        if self._figure and not any(self._figure in each for each in good.figures.values()):
            raise BuildError(
                f"The good commit gives no figure {self._figure}. {good.fault or 'Name a later one.'}"
            )
        self._tell("good", commit)
        if good.failed and not self._figure:
            self._context.say(
                f"These fail there already, and are left out: {listed(sorted(good.failed), MOST)}."
            )

    def is_bad(self, commit: str) -> bool | None:
        trial = self._trial(commit)
        findings = self._worse(trial, self._figure) if self._figure else self._different(trial)
        if findings:
            self.findings[commit] = findings
            self._tell("bad", commit)
            return True
        if why := self._doubt(trial):
            self._tell("skipped", commit, why)
            return None
        self._tell("good", commit)
        return False

    def _different(self, trial: Trial) -> list[str]:
        assert self._good and self._good.digests is not None
        files = [] if trial.digests is None else changed(self._good.digests, trial.digests)
        found = {"changed": files, "failed": sorted(trial.failed - self._good.failed)}
        return [f"{what}: {listed(names, 2 * MOST)}" for what, names in found.items() if names]

    def _worse(self, trial: Trial, name: str) -> list[str]:
        pairs = self._pairs(trial, name).items()
        return [
            of_figure(name, source, old, new)
            for source, (old, new) in pairs
            if self._bound.is_worse(new, old)
        ]

    def _doubt(self, trial: Trial) -> str:
        """Says why a commit with no findings cannot be called good, if it cannot."""
        assert self._good
        if trial.digests is None:
            return f"it does not build: {trial.cause}"
        if not (name := self._figure):
            return trial.fault and f"a verdict could not be had: {trial.cause}"
        pairs = self._pairs(trial, name)
        is_partial = len(pairs) < len(self._pairs(self._good, name)) and (trial.fault or trial.failed)
        return f"it gives no {name}: {trial.cause}".strip(": ") if is_partial or not pairs else ""

    def _pairs(self, trial: Trial, name: str) -> Mapping[str, tuple[float, float]]:
        assert self._good
        return {
            source: (values[name], trial.figures[source][name])
            for source, values in self._good.figures.items()
            if name in values and name in trial.figures.get(source, {})
        }

    def _trial(self, commit: str) -> Trial:
        """Builds the files first, since changed bytes may settle it with no need of the device."""
        good = self._good
        with closing(Attempt(self._context, commit)) as attempt:
            found = attempt.build()
            is_settled = not self._figure and good and found.digests != good.digests
            if self._judges and found.digests is not None and not is_settled:
                found = attempt.judge(found)
        self.builds += 1
        self.stages_run += found.stages_run
        return found

    def _tell(self, word: str, commit: str, why: str = "") -> None:
        self._context.say(f"{word:8}{_title(self._context, commit)}" + f"\n        {why}" * bool(why))


def _since(context: Context, good: str, name: str) -> list[str]:
    """Returns HEAD and its first parents, as far back as they contain the good commit, oldest first."""
    later = set(git(context.root, "rev-list", "--ancestry-path", f"{good}..HEAD", "--").split())
    line = git(context.root, "rev-list", "--first-parent", "--reverse", f"{good}..HEAD", "--").split()
    if not (commits := [commit for commit in line if commit in later]):
        raise BuildError(f"good={name} must be a commit before HEAD, and one that HEAD descends from.")
    return commits


def _title(context: Context, commit: str) -> str:
    subject = git(context.root, "rev-list", "-1", "--no-commit-header", "--format=%s", commit, "--").strip()
    return f"{commit[:10]} {subject}"
