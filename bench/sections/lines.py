"""Counts the lines of source that are not blank, leaving out tests, examples and these scripts."""

from collections import Counter
from pathlib import Path

import ipubuild
from bench.measure import heading, row


def run(folder, options):
    top = Path(ipubuild.__file__).parent
    counts = Counter()
    for path in sorted(top.rglob("*")):
        if path.suffix in (".py", ".c", ".h", ".html", ".jinja", ".css", ".js"):
            part = "top level" if path.parent == top else path.relative_to(top).parts[0]
            counts[part] += sum(bool(line.strip()) for line in path.read_text("utf-8").splitlines())
    heading("Source", "Lines that are not blank")
    for part, count in [*counts.most_common(), ("all", counts.total())]:
        row(part, f"{count:,}")
