"""`bisect:T`: finds the commit that changed a target's bytes, failed a verdict or made a figure worse."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

from ipubuild.core.errors import BuildError, and_more, listed, prefixed, suggestion
from ipubuild.core.git import git, is_shallow
from ipubuild.core.tasks.checks import bounds
from ipubuild.core.tasks.checks.rebuild.repository import commit_of
from ipubuild.core.tasks.context import Context
from ipubuild.core.tasks.history.questions import Changed, Skip, Worse
from ipubuild.core.tasks.history.trial import Builder

MOST = 8


def run(context: Context) -> None:
    if not (name := context.variables.get("good")):
        raise BuildError(f"Say which commit was good: bisect:{context.target_name} good=REVISION.")
    with prefixed(f"good={name} is no git revision here"):
        good = commit_of(context.root, name)
    commits, figure = [good, *_since(context, good, name)], context.variables.get("figure")
    ask = (
        Changed if figure is None else partial(Worse, context, name=figure, bound=_bound_on(context, figure))
    )
    context.say(
        f"Commits since {name}: {len(commits) - 1:,}. Each gets today's ignored files, and no other edit."
    )
    builder = Builder(context)
    with builder.opened(good) as start:
        question = ask(start)
        _tell(context, "good", good)
        findings: dict[int, list[str]] = {}

        def is_bad(index: int) -> bool | None:
            try:
                with builder.opened(commits[index]) as trial:
                    findings[index] = question.findings(trial)
            except Skip as why:
                _tell(context, "skipped", commits[index], f"\n        {why}")
                return None
            _tell(context, "bad" if findings[index] else "good", commits[index])
            return bool(findings[index])

        first, suspects = first_bad(len(commits), is_bad)
    context.say(
        "\n".join([*question.remarks(), f"Builds: {builder.builds}. Stages run: {builder.stages_run:,}."])
    )
    skipped = listed([commits[index][:10] for index in suspects], MOST)
    if first is None and skipped:
        raise BuildError(
            f"It cannot tell which commit {question.text}, if any. The last were skipped: {skipped}."
        )
    if first is None:
        raise BuildError(f"No commit since {name} {question.text}.")
    lines = [f"The first commit that {question.text} is {_title(context, commits[first])}"]
    lines += [f"  {line}" for line in (*findings[first][:MOST], *and_more(findings[first], MOST))]
    lines += [f"The cause may be in the skipped commits just before it: {skipped}."] if skipped else []
    context.say("\n".join([*lines, commits[first]]))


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


def _bound_on(context: Context, name: str) -> bounds.Bound:
    if name not in (held := bounds.of(context.target)):
        example = f'For example: {name} = {{ better = "lower" }}'
        hint = suggestion(name, held) if held else example
        raise BuildError(
            f"The [figures] of {context.target_name} must say which way {name} is better. {hint}"
        )
    return held[name]


def _since(context: Context, good: str, name: str) -> list[str]:
    """Returns HEAD and its first parents, as far back as they contain the good commit, oldest first."""
    later = set(git(context.root, "rev-list", "--ancestry-path", f"{good}..HEAD", "--").split())
    line = git(context.root, "rev-list", "--first-parent", "--reverse", f"{good}..HEAD", "--").split()
    if not (commits := [commit for commit in line if commit in later]):
        hint = " This clone is shallow: run `git fetch --unshallow`." if is_shallow(context.root) else ""
        raise BuildError(f"good={name} must be a commit before HEAD, and one that HEAD descends from.{hint}")
    return commits


def _tell(context: Context, word: str, commit: str, ending: str = "") -> None:
    context.say(f"{word:8}{_title(context, commit)}{ending}")


def _title(context: Context, commit: str) -> str:
    subject = git(context.root, "rev-list", "-1", "--no-commit-header", "--format=%s", commit, "--").strip()
    return f"{commit[:10]} {subject}"
