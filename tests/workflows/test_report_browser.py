"""The report in Chromium, used by keyboard, by touch, in a narrow window and on paper."""

import json
import re
import shutil
import time
import zlib
from pathlib import Path

import pytest
from projects import CHAIN, Folder, git, needs_cc, shell

from ipubuild import cli
from ipubuild.core.store.blob import digest_of
from ipubuild.ipu.package import costs
from ipubuild.ipu.package.read import read
from ipubuild.ipu.package.summary import summary

HOSTILE = "</script><img src=x onerror=alert(1)>&amp;\"'é"
RESERVED = {"runtime", "runtime state", "code", "tables"}
NET = """
    from ipubuild.graph import GraphBuilder

    def graph(rows, name="product", gelu=False):
        b = GraphBuilder()
        x = b.gemm(name, b.input("x", (rows, 512)), b.parameter("weight", (64, 512)))
        return b.finish(b.gelu("activation", x) if gelu else x)
"""


def net(project, tiles, target="t", **config):
    settings = "".join(f"config.{name} = {json.dumps(value)}\n" for name, value in config.items())
    rule = f'graph = "net:graph"\nprecision = "fp16"\ntiles = {tiles}\n{settings}'
    project.write({"net.py": NET, f"rules/{target}.toml": rule})


def text(page, part):
    """What can be seen of it."""
    return " ".join(page.locator(f"#{part}").inner_text().split())


def rows(page, table):
    """Each cell's first line, as a number if it is one. Folded rows count too."""
    script = "rows => rows.map(row => [...row.cells].map(cell => cell.innerText.trim().split('\\n')[0]))"
    for fold in page.locator(f"#{table} + details:not([open]) summary:visible").all():
        fold.press("Enter")
    found = page.locator(f"#{table} tbody tr").evaluate_all(script)
    return [[int(c.replace(",", "")) if re.fullmatch(r"[-+]?[\d,]+", c) else c for c in row] for row in found]


def package(project, target):
    return read(project.root / f"build/{target}/{target}.ipupkg")


def commit(project):
    for arguments in ["init", "-q"], ["add", "."], ["commit", "-qm", "Base"]:
        git(project.root, *arguments)
    return git(project.root, "rev-parse", "HEAD").strip()


def test_a_failed_validation_replaces_the_page_that_passed(project, visit):
    project.doit("validate:vit", "report:vit")
    assert text(visit(project, "vit"), "status") == "passed"
    project.write({"rules/vit.toml": project.read("rules/vit.toml") + "[validate]\nmin_cosine = 0.9999\n"})
    project.doit("validate:vit", "report:vit", status=1)
    page = visit(project, "vit")
    assert text(page, "status") == "failed" and "failed" in page.title()
    assert re.search("failed vit/validate .* lowest cosine", text(page, "verdicts"))
    assert "passed" not in page.inner_text("body")


def test_a_failed_command_shows_its_stage_and_its_output(chain, visit):
    chain.doit("build:t")
    chain.write({"rules/t.toml": CHAIN.replace("(tr", "echo no $((6 * 7)) >&2; exit 3; (tr")})
    chain.doit("build:t", status=1)
    chain.doit("report:t", status=1)
    page = visit(chain, "t")
    assert re.search("failed t/upper .* exited with status 3. no 42", text(page, "failures"))
    assert "twice not run" in text(page, "stages")
    assert "build/t/ holds other bytes" in text(page, "delivered")


def test_a_model_that_cannot_fit_shows_its_total_beside_the_chip_s(project, visit):
    net(project, 1, rows=1000)
    project.doit("report:t", status=1)
    page = visit(project, "t")
    assert "The model needs more memory than its tiles have" in text(page, "failures")
    assert [row[:2] for row in rows(page, "shortage")] == [
        ["asked for", "1,089,536 B"],
        ["available", "586,960 B"],
    ]


def test_a_model_that_does_not_fit_shows_where_memory_ran_out(project, visit):
    net(project, 1, rows=500)
    printed = project.doit("build:t", status=1)
    where, tile, asked, available = re.search(
        r"(\S+) does not fit: tile (\d+) needs ([\d,]+ B) and has ([\d,]+ B)", printed
    ).groups()
    project.doit("report:t", status=1)
    page = visit(project, "t")
    assert "failed t/fit1/recipe" in text(page, "failures")
    assert f"Memory ran out on tile {tile}, at {where}" in text(page, "failures")
    assert [row[:2] for row in rows(page, "shortage")] == [["asked for", asked], ["available", available]]
    shares = [row[1] for row in rows(page, "shares")]
    assert shares == sorted(shares, reverse=True) and f"{sum(shares):,} B" == asked


def test_a_search_is_shown_only_with_the_package_that_it_led_to(project, visit):
    net(project, 8, rows=64, name=HOSTILE)
    slow = json.dumps({"plans": {HOSTILE: {"grid": [1, 1, 1]}}})
    project.write({"rules/t.recipe.json": slow, "slow.json": slow})
    project.doit("search:t", "build:t", "report:t", "steps=1")
    page, cycles = visit(project, "t"), summary(package(project, "t"))["modelled_cycles"]
    (_, start, _), (_, best, _) = rows(page, "search")
    assert start > best == cycles
    usual = project.read("build/t.report.html")

    for variable, gains in ("recipe=slow.json", 0), ("state=build/t.search.json", 2):
        stem = re.search(r"Wrote build/(t@.*)\.report\.html", project.doit("report:t", variable))[1]
        page = visit(project, stem)
        assert variable in text(page, "variant") and len(rows(page, "search")) == gains
    assert project.read("build/t.report.html") == usual

    net(project, 8, rows=48, name=HOSTILE)
    project.doit("report:t")
    page = visit(project, "t")
    assert "No search led to this package" in text(page, "search")
    assert f"{start:,}" not in page.content()


@pytest.mark.parametrize("first, jobs", [("build", "1"), ("validate", "2")])
def test_a_report_after_a_search_is_of_the_searched_package(project, visit, first, jobs):
    project.write({"rules/mlp.recipe.json": '{"plans": {"block.up": {"grid": [2, 4, 2]}}}'})
    project.doit("-n", jobs, f"{first}:mlp", "search:mlp", "report:mlp", "steps=1")
    page = visit(project, "mlp")
    assert "No search led" not in text(page, "search")
    (_, start, _), (_, best, _) = rows(page, "search")
    assert start > best and f"{best:,}" in text(page, "figures")
    assert "not run mlp/validate" in text(page, "verdicts")
    assert "build/mlp/ holds other bytes" in text(page, "delivered")


@needs_cc
def test_it_runs_no_device_test(tmp_path, visit):
    example = Folder(shutil.copytree(Path(__file__).parents[2] / "examples/cc", tmp_path / "cc"))
    example.doit("report:device")
    page = visit(example, "device")
    assert "test" not in example.rows and "program" in example.ran()
    assert text(page, "status") == "not run" and "not run device/test" in text(page, "verdicts")
    example.doit("validate:device")
    example.doit("report:device")
    assert text(visit(example, "device"), "status") == "passed"


def test_it_names_its_bytes_its_commit_and_its_time(project, visit):
    head, began = commit(project), time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime())
    project.doit("report:vit")
    page = visit(project, "vit")
    digest = digest_of((project.root / "build/vit/vit.ipupkg").read_bytes())
    found = re.fullmatch(
        f"vit.ipupkg {digest} Written (.*) UTC, at commit {head}. build/vit/ holds these bytes.",
        text(page, "provenance"),
    )
    assert found[1] >= began

    project.write({"rules/vit.toml": project.read("rules/vit.toml").replace("seed = 0", "seed = 1")})
    project.doit("report:vit")
    page = visit(project, "vit")
    assert "build/vit/ holds other bytes" in text(page, "delivered")
    assert digest not in page.content() and "with uncommitted changes" in text(page, "provenance")


def test_the_keyboard_or_a_finger_finds_what_fills_a_tile(project, visit):
    project.doit("report:vit")
    peaks = costs.memory(package(project, "vit").program).max(axis=0).tolist()
    page = visit(project, "vit", 390, has_touch=True)

    def listed():
        sizes = [row[2] for row in rows(page, "live")]
        assert sizes == sorted(sizes, reverse=True)
        return int(page.input_value("#tile")), sum(sizes)

    fullest, emptiest = peaks.index(max(peaks)), peaks.index(min(peaks))
    assert listed() == (fullest, max(peaks))
    page.locator("#map i").nth(emptiest).tap()
    assert listed() == (emptiest, min(peaks))
    page.press("#tile", "ArrowDown")
    assert listed() == (emptiest - 1, peaks[emptiest - 1])
    page.focus("#tile")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert listed() == (fullest, max(peaks))

    operations = summary(package(project, "vit"))["cycles_by_operation"]
    assert text(page, "operations").startswith("operation compute exchange total")
    assert {row[0]: {"compute": row[1], "exchange": row[2]} for row in rows(page, "operations")} == operations


def test_the_keyboard_or_a_finger_reads_every_buffer_of_a_tile(project, visit):
    project.doit("report:vit")
    symbols = package(project, "vit").program.symbols
    page = visit(project, "vit", 390, has_touch=True)
    for tile in 0, 63:
        page.fill("#tile", str(tile))
        listed = [[row[0], *row[2:4]] for table in ("live", "others") for row in rows(page, table)]
        own = [[each.name, each.size, hex(each.address)] for each in symbols if tile in each.tile]
        assert sorted(row for row in listed if row[0] not in RESERVED) == sorted(own)
        assert page.locator("#memory tbody tr:visible").count() == len(listed)
    page.locator("#buffers rect.reserved").last.tap()
    assert text(page, "touched").startswith("tables: 16,384 B at 0x")


def test_the_chart_of_a_nearly_empty_tile_is_not_blank(project, visit):
    project.doit("report:vit")
    page = visit(project, "vit")
    covered = """boxes => new Set(boxes.map(box => box.getBoundingClientRect()).flatMap(
        ({top, height}) => Array.from({length: height}, (_, row) => Math.round(top) + row))).size"""
    height = page.locator("#buffers").bounding_box()["height"]
    assert page.locator("#buffers rect").evaluate_all(covered) > 0.6 * height
    assert re.search(r"\d{3},\d{3} B unused", page.locator("#buffers").text_content())


def test_reserved_memory_is_marked_and_is_what_inspect_says(project, visit, capsys):
    project.doit("report:vit")
    page = visit(project, "vit")
    assert cli.main(["inspect", str(project.root / "build/vit/vit.ipupkg")]) == 0
    said = dict(re.findall(r"(?m)^(\w+) +(.*)", capsys.readouterr().out))
    reserved = {row[0]: row[2] for row in rows(page, "live") if row[1] == "reserved"}
    assert reserved.keys() == RESERVED
    assert all(f"{name} {size:,} B" in said["reserved"] for name, size in reserved.items())
    total = f"{sum(reserved.values()):,} B are reserved"
    assert total in said["tiles"] and total in text(page, "peak")
    for name in "code", "tables":
        used = re.search(r"([\d,]+) B used", said[name])
        assert 0 < int(used[1].replace(",", "")) < reserved[name]
        assert re.search(f"{name} (at most )?{used[0]}", text(page, "live"))


def test_a_tile_that_does_not_exist_gets_a_complaint(project, visit):
    net(project, 1472, rows=64)
    project.doit("report:t")
    page = visit(project, "t")
    for typed, complaint in ("1472", "There is no tile 1472."), ("1.5", "1.5"), ("-1", "-1"), ("", "Give"):
        page.fill("#tile", "")
        page.locator("#tile").press_sequentially(typed)
        assert complaint in text(page, "complaint") and "0 to 1471" in text(page, "complaint")
        assert not any(
            page.is_visible(part) for part in ("#buffers", "#live", "#others", "#peak", "#map .chosen")
        )
    page.locator("#tile").press_sequentially("1471")
    assert text(page, "peak").startswith("tile 1471:") and not page.is_visible("#complaint")


def test_a_narrow_window_has_readable_tables(project, visit):
    shutil.copytree(project.root / "build", project.root / "saved")
    project.write({"rules/vit.toml": project.read("rules/vit.toml").replace("tiles = 64", "tiles = 48")})
    project.doit("report:vit", "base=saved")
    page = visit(project, "vit", 390)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    cramped = """cells => cells.filter(cell => cell.checkVisibility() && cell.innerText.trim() && (
        cell.scrollWidth > cell.clientWidth + 1 || cell.getBoundingClientRect().right > 390
        || cell.clientWidth < 6 * Math.min(12, cell.innerText.trim().length))).map(cell => cell.innerText)"""
    cells = page.locator("td, th, .timeline > span")
    assert cells.count() > 100 and cells.evaluate_all(cramped) == []
    assert page.locator("#buffers text").first.bounding_box()["height"] > 10
    assert page.locator("#cycle-changes tbody tr:visible").count() <= 14


def test_printing_keeps_the_colours(project, visit):
    """Chromium leaves backgrounds out of a PDF unless the page insists. A fill there is `R G B rg`."""
    project.doit("report:vit")
    page = visit(project, "vit", color_scheme="dark")
    page.add_style_tag(content="svg { display: none }")  # Those keep their colours anyway.
    streams = re.findall(rb"(?s)stream\n(x\x9c.*?)\nendstream", page.pdf(print_background=False))
    fills = set(re.findall(rb"([\d.]+) ([\d.]+) ([\d.]+) rg", b"".join(map(zlib.decompress, streams))))
    colours = {"".join(f"{round(255 * float(part)):02x}" for part in fill) for fill in fills}
    assert colours >= {"3f7fd6", "e08a1e", "1d2330"}  # Compute, exchange, and dark ink.


def test_long_coloured_output_is_folded_and_plain(folder, visit):
    script = r"for n in $(seq 400); do printf '\033[32mok\033[0m case %s\n' $n; done; exit 1"
    folder.write({"rules/t.toml": shell("test", script, pool="verdict")})
    folder.doit("validate:t", "report:t", status=1)
    page = visit(folder, "t")
    assert page.locator("#verdicts").bounding_box()["height"] < 400
    assert "ok case 400" in text(page, "verdicts") and "ok case 200" not in text(page, "verdicts")
    page.press("#verdicts summary", "Enter")
    assert text(page, "verdicts").count("ok case") == 400
    assert "\x1b" not in page.content()


def test_a_comparison_has_cycles_memory_and_stages(project, visit):
    net(project, 8, rows=64)
    project.doit("build:t", "lock:t")
    before = summary(base := package(project, "t"))["cycles_by_operation"]
    old = costs.memory(base.program).max(axis=0).tolist()
    head = commit(project)
    net(project, 6, rows=64, gelu=True)
    project.doit("build:t", "lock:t", "report:t", "base=HEAD")
    after = summary(package(project, "t"))["cycles_by_operation"]
    new = costs.memory(package(project, "t").program).max(axis=0).tolist()
    page = visit(project, "t")
    assert head in text(page, "comparison") and "does not match" not in text(page, "comparison")

    def side(operations, name):
        return sum(operations[name].values()) if name in operations else "absent"

    shown = rows(page, "cycle-changes")
    assert {row[0]: row[1:3] for row in shown} == {
        n: [side(before, n), side(after, n)] for n in before | after
    }
    assert sum(row[4] for row in shown) == sum(each["compute"] for each in after.values()) - sum(
        each["compute"] for each in before.values()
    )
    tiles = {}
    for names, was, now, _ in rows(page, "tile-changes"):
        ends = [int(end) for end in str(names).split(" to ")]
        tiles |= dict.fromkeys(range(ends[0], ends[-1] + 1), (was, now))
    pairs = enumerate(zip(old, [*new, "absent", "absent"], strict=True))
    assert tiles == {tile: (was, now) for tile, (was, now) in pairs if was != now}
    stages = dict(rows(page, "stage-changes"))
    assert "gelu" in stages["graph"] and "package" in stages and "source" not in stages


@pytest.mark.parametrize("base, now, word", [(64, 32, "removed"), (32, 64, "added")])
def test_the_tiles_that_grew_come_first(project, visit, base, now, word):
    rule, peaks = project.read("rules/vit.toml"), []
    for tiles in base, now:
        shutil.copytree(project.root / "build/vit", project.root / "saved", dirs_exist_ok=True)
        project.write({"rules/vit.toml": rule.replace("tiles = 64", f"tiles = {tiles}")})
        project.doit("build:vit")
        peaks.append(costs.memory(package(project, "vit").program).max(axis=0)[:32])
    changes = peaks[1] - peaks[0]
    project.doit("report:vit", "base=saved")
    for scheme in "light", "dark":
        page = visit(project, "vit", color_scheme=scheme)
        shown = rows(page, "tile-changes")
        assert shown[0][3] == changes.max() > 0
        order = [("absent" in row, row[3] < 0, -abs(row[3])) for row in shown]
        assert order == sorted(order)
        assert f"{sum(changes > 0)} grew, {sum(changes < 0)} shrank, 32 {word}" in text(
            page, "changed-memory"
        )

        def colour(cell):
            return cell.evaluate("cell => getComputedStyle(cell).backgroundColor")

        most, cells, key = abs(changes).argmax(), page.locator("#change-map i"), page.locator("#change-key i")
        assert colour(cells.nth(most)) == colour(key.last if changes[most] > 0 else key.first)
        assert colour(cells.last) not in map(colour, key.all())
        assert f"-{abs(changes).max():,} B" in text(page, "changed-memory")


def test_a_base_that_is_not_its_own_lock_s_is_doubted(chain, visit):
    chain.doit("lock:t")
    chain.write({"in.txt": "b", ".gitignore": "build\ncache\n"})
    commit(chain)
    chain.doit("report:t", "base=HEAD")
    assert "the base does not match its own rules/t.lock" in text(visit(chain, "t"), "comparison")


def test_a_base_s_device_test_does_not_run(chain, visit, tmp_path):
    test = shell("test", f"touch {tmp_path}/ran; false", needs=["twice"], pool="verdict")
    chain.write({"rules/t.toml": CHAIN + test, ".gitignore": "build\ncache\n"})
    commit(chain)
    chain.write({"in.txt": "b"})
    chain.doit("report:t", "base=HEAD")
    assert [row[0] for row in rows(visit(chain, "t"), "stage-changes")] == ["upper", "twice"]
    assert not (tmp_path / "ran").exists()


def test_names_stay_text(project, visit):
    name = "<b>é&"
    net(project, 6, name, rows=40, name=HOSTILE)
    project.doit(f"build:{name}")
    shutil.copytree(project.root / "build", project.root / "<img src=x>")
    project.doit(f"report:{name}", "base=<img src=x>")
    page = visit(project, name)
    assert page.inner_text("h1") == name and page.locator("img").count() == 0
    for part in "cycles", "buffers", "memory", "cycle-changes":
        assert HOSTILE in page.locator(f"#{part}").text_content()
