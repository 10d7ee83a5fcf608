"""The gate's outcomes as JSON, JUnit XML and Markdown."""

import json
import os
import re
from collections import Counter
from collections.abc import Mapping
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from ipubuild.core.tasks.checks.outcome import Outcome

VERSION = 1
_TAGS = {"failed": "failure", "error": "error", "skipped": "skipped"}
_WORDS = {"passed": "passed", "failed": "failed", "error": "could not run", "skipped": "skipped"}
_NOT_XML = re.compile("[\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")


def headline(outcomes: list[Outcome]) -> str:
    counts = Counter(outcome.status for outcome in outcomes)
    parts = ", ".join(f"{count} {_WORDS[status]}" for status, count in counts.items())
    return f"The gate {'passed' if _passed(outcomes) else 'failed'}. Checks: {parts}"


def as_json(outcomes: list[Outcome]) -> str:
    checks = [outcome.as_json() for outcome in outcomes]
    return json.dumps({"version": VERSION, "passed": _passed(outcomes), "checks": checks}, indent=2) + "\n"


def as_junit(outcomes: list[Outcome]) -> str:
    counts = Counter(outcome.status for outcome in outcomes)
    totals = {"tests": len(outcomes), "failures": counts["failed"], "errors": counts["error"]}
    figures = totals | {
        "skipped": counts["skipped"],
        "time": round(sum(each.seconds for each in outcomes), 3),
    }
    top = Element("testsuites")
    suite = SubElement(top, "testsuite", {name: str(value) for name, value in figures.items()}, name="gate")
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


def as_markdown(outcomes: list[Outcome], pages: Mapping[str, str]) -> str:
    """`pages` names each target's report, which lies in the same folder."""
    links = [f"[{_plain(target)}]({quote(os.fsencode(file))})" for target, file in pages.items()]
    lines = [f"## {headline(outcomes)}", "", *([f"Reports: {', '.join(links)}", ""] if links else [])]
    lines += ["| Check | Result | Seconds | Summary |", "|---|---|--:|---|"]
    for outcome in outcomes:
        result = f"**{_WORDS[outcome.status]}**" if outcome.is_bad else outcome.status
        lines.append(
            f"| {_plain(outcome.name)} | {result} | {outcome.seconds:.1f} | {_plain(outcome.summary)} |"
        )
    for outcome in sorted(outcomes, key=lambda outcome: not outcome.is_bad):
        if outcome.details:
            lines += ["", f"### {_plain(outcome.name)}", ""]
            lines += [f"    {part}" for line in outcome.details for part in line.splitlines() or [""]]
    return "\n".join(lines) + "\n"


def _passed(outcomes: list[Outcome]) -> bool:
    return not any(outcome.is_bad for outcome in outcomes)


def _plain(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#!]", r"\\\g<0>", " ".join(text.split()))
