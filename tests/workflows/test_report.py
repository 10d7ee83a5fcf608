"""`report:T`. Where there is a Chromium on PATH, the page is also read after its script has run."""

import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import pytest

from ipubuild.package.read import read
from ipubuild.package.summary import summary

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
HOSTILE = "</script><img src=x onerror=alert(1)>&amp;\"'é"
OWN_GRAPH = f"""
    from ipubuild.graph import GraphBuilder

    def graph():
        builder = GraphBuilder()
        return builder.finish(builder.gelu({HOSTILE!r}, builder.input("x", (40, 32))))
"""


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.builder = TreeBuilder()
        self.feed(text)
        self.root = self.builder.close()

    def handle_starttag(self, tag, attrs):
        self.builder.start(tag, dict(attrs))
        if tag in ("meta", "input", "img"):
            self.builder.end(tag)

    def handle_endtag(self, tag):
        self.builder.end(tag)

    def handle_data(self, data):
        self.builder.data(data)

    def part(self, name):
        return self.root.find(f".//*[@id='{name}']")

    def text(self, name):
        return " ".join("".join(self.part(name).itertext()).split())

    def timeline(self):
        """Each stage's outcome and reason."""
        rows = self.root.iterfind(".//div[@class='timeline']")
        return {row[0].text: (row[1][0].text, row[4].text) for row in rows}


def report(project, target, *before, **environment):
    assert f"build/{target}.report.html" in project.doit(*before, f"report:{target}", **environment)
    return Page(project.read(f"build/{target}.report.html"))


def in_browser(file, script):
    """The page after its own script, and then `script`."""
    driven = file.with_name("driven.html")
    driven.write_text(file.read_text().replace("</body>", f"<script>{script}</script></body>"))
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update", "--enable-logging=stderr"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={file.with_name('profile')}"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    command = [CHROMIUM, *flags, "--dump-dom", driven.as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert "CONSOLE" not in done.stderr  # An exception, or a request that the page's policy blocked.
    return Page(done.stdout)


def test_it_shows_the_last_build_that_did_work_and_the_verdict(project):
    page = report(project, "vit")
    assert set(page.timeline().values()) == {("ran", "not built here before")}
    assert "not run vit/validate" in page.text("verdicts")
    assert not project.ran()

    project.write({"rules/vit.toml": project.read("rules/vit.toml").replace("seed = 0", "seed = 1")})
    project.doit("build:vit")
    expected = {name: (row["outcome"], row["reason"]) for name, row in project.rows.items()}
    assert {outcome for outcome, _ in expected.values()} == {"ran", "local"}
    project.write({"rules/vit.toml": project.read("rules/vit.toml") + "[validate]\nmin_cosine = 0.9999\n"})
    project.doit("validate:vit", status=1)
    page = report(project, "vit")
    assert page.timeline() == expected | {"validate": ("ran", "not built here before")}
    assert "failed vit/validate lowest cosine 0.99" in page.text("verdicts")

    facts = summary(read(project.root / "build/vit/vit.ipupkg"))
    shown = {row[0].text: row.get("title") for row in page.root.iterfind(".//div[@class='operation']")}
    assert shown == {
        name: f"{row['compute']:,} compute, {row['exchange']:,} exchange"
        for name, row in facts["cycles_by_operation"].items()
    }
    assert not re.search(r"\b(src|href)=|url\(|@import", project.read("build/vit.report.html"))


def test_a_command_target_has_its_stages_and_its_lock(chain):
    page = report(chain, "t", "lock:t")
    assert page.timeline().keys() == {"upper", "twice"}
    assert "passed check:t" in page.text("verdicts")
    chain.write({"in.txt": "b"})
    assert "failed check:t the delivered bytes differ" in report(chain, "t").text("verdicts")


def test_a_damaged_search_state_costs_only_its_own_part(project):
    project.write({"build/vit.search.json": '{"history": [{"attempts": 1}]}'})
    assert "vit.search.json: history.cycles is missing" in report(project, "vit").text("search")


@pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on PATH")
def test_in_chromium_a_click_draws_a_tile_and_names_stay_text(project):
    history = [
        {"attempts": 2, "cycles": 9000, "change": HOSTILE},
        {"attempts": 5, "cycles": 8000, "change": "b"},
    ]
    name = "<b>é&"
    project.write(
        {
            "own.py": OWN_GRAPH,
            f"rules/{name}.toml": 'graph = "own:graph"\nprecision = "fp16"\ntiles = 6\n',
            f"build/{name}.search.json": json.dumps({"attempts": 7, "history": history}),
        }
    )
    report(project, name, f"build:{name}")
    page = in_browser(project.root / f"build/{name}.report.html", "map.children[1].click()")
    assert page.root.find(".//h1").text == name
    assert page.root.find(".//img") is None
    assert HOSTILE in page.text("cycles") and HOSTILE in page.text("buffers")
    assert f"2 9,000 {HOSTILE}" in " ".join(cell.text for cell in page.part("search").iter("td"))
    assert len(page.part("search").findall(".//circle")) == 2

    cells = list(page.part("map"))
    assert [cell.get("class") for cell in cells].index("chosen") == 1
    peaks = [re.search(r": ([\d,]+) B", cell.get("title"))[1] for cell in cells]
    assert len(peaks) == 6
    assert f"peak {peaks[1]} B at" in page.text("peak")
    fullest = summary(read(project.root / f"build/{name}/{name}.ipupkg"))["peak_tile_bytes"]
    assert max(int(peak.replace(",", "")) for peak in peaks) == fullest
