"""The gate's outcomes as JSON, JUnit XML and Markdown."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from ipubuild.core.changes import against
from ipubuild.core.errors import and_more
from ipubuild.core.tasks.checks.holding import Row
from ipubuild.core.tasks.checks.outcome import Outcome
from ipubuild.core.tasks.gate.since import Changes

VERSION = 1
# GitHub shows no summary that is larger than 1 MiB.
MOST_ROWS, MOST_LINES, WIDEST = 60, 80, 400
_TAGS = {"failed": "failure", "error": "error", "skipped": "skipped"}
_WORDS = {"passed": "passed", "failed": "failed", "error": "could not run", "skipped": "skipped"}
_NOT_XML = re.compile("[\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")


@dataclass
class Report:
    outcomes: list[Outcome] = field(default_factory=list)
    base: str = ""
    # These are by target.
    figures: dict[str, list[Row]] = field(default_factory=dict)
    changes: dict[str, Changes] = field(default_factory=dict)
    pages: dict[str, str] = field(default_factory=dict)  # They lie in the same folder.

    @property
    def passed(self) -> bool:
        return not any(outcome.is_bad for outcome in self.outcomes)

    def headline(self) -> str:
        counts = Counter(outcome.status for outcome in self.outcomes)
        parts = ", ".join(f"{count} {_WORDS[status]}" for status, count in counts.items())
        return f"The gate {'passed' if self.passed else 'failed'}. Checks: {parts}"

    def account(self, target: str) -> list[str]:
        """Returns a title and what has changed in the target since the base, or nothing."""
        lines = self.changes[target].lines() if target in self.changes else []
        return [f"What changed in {target} since {self.base}", *lines] if lines else []

    def explained(self) -> list[Outcome]:
        """Returns the outcomes, for a reader who may see only one of them."""
        return [
            replace(each, details=each.details + self.account(each.target)) if each.is_bad else each
            for each in self.outcomes
        ]


def as_json(report: Report) -> str:
    found = {
        "version": VERSION,
        "passed": report.passed,
        "checks": [outcome.as_json() for outcome in report.explained()],
        "figures": {
            target: [row._asdict() for row in rows] for target, rows in report.figures.items() if rows
        },
    }
    if report.base:
        found["changes"] = {target: each.lines() for target, each in report.changes.items() if each.lines()}
    return json.dumps(found, indent=2) + "\n"


def as_junit(report: Report) -> str:
    outcomes = report.explained()
    counts = Counter(outcome.status for outcome in outcomes)
    totals = {"tests": len(outcomes), "failures": counts["failed"], "errors": counts["error"]}
    totals |= {"skipped": counts["skipped"]}
    seconds = str(round(sum(each.seconds for each in outcomes), 3))
    top = Element("testsuites")
    attributes = {name: str(value) for name, value in totals.items()}
    suite = SubElement(top, "testsuite", attributes, time=seconds, name="gate")
    if any(report.figures.values()):
        properties = SubElement(suite, "properties")
        for target, row in _rows(report):
            SubElement(properties, "property", name=f"{target}/{row.source}/{row.name}", value=str(row.value))
    for outcome in outcomes:
        names = {"classname": outcome.target or "gate", "name": outcome.name}
        case = SubElement(suite, "testcase", names, time=str(outcome.seconds))
        if outcome.status == "passed":
            SubElement(case, "system-out").text = outcome.text()
        else:
            SubElement(case, _TAGS[outcome.status], message=outcome.summary).text = outcome.text()
    indent(top)
    text = _NOT_XML.sub("\ufffd", tostring(top, "unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'


def as_markdown(report: Report) -> str:
    """What needs a reader comes first, and the details of what passed are folded away."""
    links = [f"[{_plain(target)}]({quote(os.fsencode(file))})" for target, file in report.pages.items()]
    lines = [f"## {report.headline()}", "", *([f"Reports: {', '.join(links)}", ""] if links else [])]
    lines += ["| Check | Result | Seconds | Summary |", "|---|---|--:|---|"]
    for outcome in sorted(report.outcomes, key=lambda outcome: not outcome.is_bad):
        result = f"**{_WORDS[outcome.status]}**" if outcome.is_bad else outcome.status
        lines.append(
            f"| {_plain(outcome.name)} | {result} | {outcome.seconds:.1f} | {_plain(outcome.summary)} |"
        )
    lines += _figures(report)
    for title, *account in filter(None, map(report.account, report.changes)):
        lines += _section(title, account)
    folded: list[str] = []
    alike = defaultdict(list)  # A stage that fails stops every check with the same words.
    for outcome in filter(lambda outcome: outcome.details, report.outcomes):
        alike[outcome.is_bad, tuple(outcome.details)].append(outcome.name)
    for (is_bad, details), names in alike.items():
        (lines if is_bad else folded).extend(_section(", ".join(names), details))
    if folded:
        lines += ["", "<details><summary>The checks that passed</summary>", *folded, "", "</details>"]
    return "\n".join(lines) + "\n"


def _rows(report: Report) -> list[tuple[str, Row]]:
    return [(target, row) for target, rows in report.figures.items() for row in rows]


def _figures(report: Report) -> list[str]:
    if not (rows := sorted(_rows(report), key=lambda each: each[1].urgency())):
        return []
    base = "Against the base | " * bool(report.base)
    lines = ["", "### Figures", "", f"| Figure | Of | Now | Against the lock | {base}Bound |"]
    lines.append(f"|---|---|--:|--:|{'--:|' * bool(base)}---|")
    for target, row in rows[:MOST_ROWS]:
        cells = [_plain(row.name), _plain(f"{target}/{row.source}"), f"{row.value:,}"]
        cells += [against(each, row.value) for each in [row.locked, row.base][: 2 if base else 1]]
        cells.append(f"**{row.status}**: {row.bound}" if row.is_bad else row.bound)
        lines.append(f"| {' | '.join(cells)} |")
    return lines + [f"\n... {more} in the JSON report." for more in and_more(rows, MOST_ROWS, "figures")]


def _section(title: str, details: Sequence[str]) -> list[str]:
    lines = [part[:WIDEST] for line in details for part in line.splitlines() or [""]]
    if (cut := len(lines) - MOST_LINES) > 0:
        lines[MOST_LINES // 2 : -MOST_LINES // 2] = [f"[{cut:,} more lines are in the JSON report]"]
    return ["", f"### {_plain(title)}", "", *(f"    {line}" for line in lines)]


def _plain(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#!]", r"\\\g<0>", " ".join(text.split()))
