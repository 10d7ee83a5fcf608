"""Whether a package's outputs are close enough to the reference's."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from attrs import asdict, filters, frozen

from ipubuild.core.errors import BuildError
from ipubuild.ipu.models.reference.agreement import Agreement
from ipubuild.ipu.package.decoding import LOGITS

_MOST_FAULTS = 5


@frozen
class Limits:
    """None is no limit. With `min_agreement`, the labels are judged."""

    min_cosine: float | None
    max_relative_error: float | None
    max_token_error: float | None
    max_error: float | None = None
    min_agreement: float | None = None


def judge(found: list[Agreement], limits: Limits) -> tuple[bool, str, dict[str, Any]]:
    """Whether it passes, a summary with a line for each fault, and the details as JSON."""
    rows = [asdict(each, filter=filters.exclude("values", "labels")) for each in found]
    details: dict[str, Any] = {"lowest_cosine": min(each.cosine for each in found), "rows": rows}
    if odd := next((each for each in found if each.error is None), None):
        where = "on the device alone" if odd.is_reference_finite else "in the reference itself"
        details |= {"largest_error": None, "largest_relative_error": None, "worst": odd.input}
        return False, f"{odd.output} holds a NaN or an infinity for {odd.input}, {where}", details
    furthest = max(found, key=relative)
    details["largest_error"] = max(each.error or 0 for each in found)
    details |= {"largest_relative_error": furthest.relative_error, "worst": furthest.input}
    summary, faults = _by_values(found, limits)
    scored = [each for each in found if each.output == LOGITS] or found
    mislabelled = [each for each in scored if each.labels.wrong]
    if limits.min_agreement is not None:
        count, wrong = _counted(scored)
        details["agreement"] = (count - wrong) / count
        needed = f"at least {100 * limits.min_agreement:g}% needed"
        summary = f"{count - wrong:,} of {count:,} labels agree ({needed}), {summary}"
        if details["agreement"] < limits.min_agreement:
            faults += _shown(mislabelled)
            details["worst"] = mislabelled[0].input
    elif faults and not mislabelled and scored[0].output == LOGITS and scored[0].labels.classes > 1:
        faults.append('Every label agrees. If only the labels matter, set validate.metric = "top1".')
    return not faults, "\n".join([summary, *faults]), details


def _by_values(found: list[Agreement], limits: Limits) -> tuple[str, list[str]]:
    """The worst figures, and the faults."""
    lowest, furthest = min(found, key=lambda each: each.cosine), max(found, key=relative)
    largest, token = (
        max(found, key=lambda each: each.error or 0),
        max(found, key=lambda each: each.token_error),
    )

    def place(each: Agreement) -> str:
        return each.input + f" in {each.output}" * any(other.output != each.output for other in found)

    def values(each: Agreement) -> str:
        return f"For {each.input}, {each.output} {each.values}."

    summary = (
        f"lowest cosine {lowest.cosine:.6f} on {place(lowest)}"
        f"{_limit('at least {:g} needed', limits.min_cosine)}, "
        f"largest relative error {relative(furthest):.4g} on {place(furthest)}"
        f"{_limit('at most {:.4g} allowed', limits.max_relative_error)}, "
        f"largest absolute error {largest.error:.4g}{_limit('at most {:g} allowed', limits.max_error)}, "
        f"over {len({each.input for each in found})} inputs"
    )
    broken = [lowest] * (lowest.cosine < (limits.min_cosine or -np.inf))
    broken += [furthest] * _exceeds(relative(furthest), limits.max_relative_error)
    broken += [largest] * _exceeds(largest.error or 0, limits.max_error)
    if not broken and _exceeds(token.token_error, limits.max_token_error):
        allowed = _limit("at most {:.4g} allowed", limits.max_token_error)
        return summary, [
            values(token),
            f"One token of {place(token)} is out by {token.token_error:.4g}{allowed}.",
        ]
    return summary, [*map(values, dict.fromkeys(broken))]


def relative(found: Agreement) -> float:
    return np.inf if found.relative_error is None else found.relative_error


def _counted(scored: list[Agreement]) -> tuple[int, int]:
    """All the labels, and the wrong ones."""
    if lone := next((each for each in scored if each.labels.classes < 2), None):
        raise BuildError(
            f'validate.metric = "top1" needs two classes or more, and {lone.output} has one score.'
        )
    return sum(each.labels.count for each in scored), sum(each.labels.wrong for each in scored)


def _shown(rows: list[Agreement]) -> Iterator[str]:
    yield from (f"For {each.input}, {each.output} {each.labels.fault}." for each in rows[:_MOST_FAULTS])
    if more := rows[_MOST_FAULTS:]:
        yield f"{len(more):,} more have a wrong label."


def _exceeds(value: float, limit: float | None) -> bool:
    return limit is not None and value > limit


def _limit(words: str, limit: float | None) -> str:
    return "" if limit is None else f" ({words.format(limit)})"
