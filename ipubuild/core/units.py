"""Sizes and durations as people write them, such as "2 GB" and "30 days"."""

import math
import re
from collections.abc import Mapping

from ipubuild.core.errors import BuildError

SIZES = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
SIZES |= {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}
AGES = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 604800}


def quantity(text: object, units: Mapping[str, int], where: str, example: str) -> float:
    if text == "unlimited":
        return math.inf
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]+?)s?\s*", str(text).lower())
    if not match or match[2] not in units:
        raise BuildError(f'{where} is {text!r}. Write it like "{example}", or "unlimited".')
    return float(match[1]) * units[match[2]]
