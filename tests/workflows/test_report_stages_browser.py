"""What the report says of stages, in Chromium: warnings, errors, groups and times."""

import re
import shutil

import pytest
from projects import CHAIN, DODO, needs_cc, shell

RED = "rgb(216, 67, 78)"
WARNS = """
from ipubuild.core.declare.results import warn

def make() -> dict[str, str]:
    warn("its scales are for <b>other</b> weights.")
    return {"out": "x"}
"""
OWN_TARGET = 'ipubuild.tasks(ipubuild.Target("t", ipubuild.Stage("t/pack", "steps:make", split=True)))'


def text(page, selector):
    """What can be seen of it."""
    return " ".join(" ".join(page.locator(selector).all_inner_texts()).split())


def row(page, name):
    return page.locator(f".timeline:has(> span:first-child:text-is('{name}'))")


def marked(page, mark):
    """The rows that can be seen with this mark."""
    return page.locator(f".timeline:visible:has(.mark.{mark}) > span:first-child").all_inner_texts()


def each_file(folder, count, script):
    """`prepare`, then `compile` for each file beside `manual`, then `link`."""
    folder.write({f"source/unit_{number:02}.c": "" for number in range(count)})
    tables = [
        shell("prepare", "echo >ready", outputs=["ready"]),
        shell("compile", script, foreach="source/*.c", needs=["prepare"], outputs=["{stem}.o"]),
        shell("manual_for_the_library", "echo >manual", outputs=["manual"]),
        shell("link", "echo >all", needs=["compile", "manual_for_the_library"], outputs=["all"]),
    ]
    folder.write({"rules/t.toml": "".join(tables)})


@needs_cc
def test_a_compiler_s_warning_is_shown_whether_it_ran_or_was_a_hit(folder, visit):
    script = "cc -Wall -fdiagnostics-color=always -c a.c"
    rule = shell("a", script, inputs=["a.c"], outputs=["a.o"], tools=["cc"])
    rule += shell("test", "true", needs=["a"], pool="verdict")
    folder.write({"rules/t.toml": rule, "a.c": "void f(void) { int idle; }\n"})
    folder.doit("validate:t")
    for outcome in "ran", "local":
        folder.doit("report:t")
        page = visit(folder, "t")
        assert re.match("t passed 1 stage has warnings", text(page, "header"))
        assert marked(page, "warning") == ["a"] and outcome in row(page, "a").inner_text()
        assert "warning: unused variable" in text(page, "#warnings")
        assert "int idle;" not in text(page, "#warnings")
        row(page, "a").locator("a").press("Enter")
        assert "int idle;" in text(page, "#warnings")
        shutil.rmtree(folder.store / "projects")  # As a new checkout with the same store.


def test_a_warning_that_a_stage_keeps_is_shown_as_text(folder, visit):
    folder.write({"dodo.py": DODO.replace("ipubuild.tasks()", OWN_TARGET), "steps.py": WARNS})
    folder.doit("report:t")
    page = visit(folder, "t")
    assert "pack its scales are for <b>other</b> weights." in text(page, "#warnings")
    assert marked(page, "warning") == ["pack"] and "warnings" in page.title()


def test_many_long_warnings_leave_the_page_small(folder, visit):
    each_file(folder, 130, "echo warning: {file}; seq 5000; echo >{stem}.o")
    folder.doit("report:t")
    page = visit(folder, "t")
    assert "130 stages have warnings" in text(page, "header") and "122 more" in text(page, "#warnings")
    row(page, "compile").press("Enter")
    row(page, "source/unit_99.c").locator("a").press("Enter")
    assert "no room for more output. doit log:t prints it." in text(page, "#warnings")


def test_stages_that_need_each_other_are_no_group_whatever_their_names(folder, visit):
    rule = shell('"lib/a"', "echo >a", outputs=["a"]) + shell(
        '"lib/b"', "echo >b", needs=["lib/a"], outputs=["b"]
    )
    folder.write({"rules/t.toml": rule})
    folder.doit("report:t")
    assert visit(folder, "t").locator("#stages svg .name").all_text_contents() == ["lib/a", "lib/b"]


def test_talk_of_warnings_is_no_warning(folder, visit):
    script = "echo cc -Wno-warning -Wno-deprecated warning.c; echo 0 warnings; echo >a"
    folder.write({"rules/t.toml": shell("a", script, outputs=["a"])})
    folder.doit("report:t")
    assert "warning" not in text(visit(folder, "t"), "body")


def test_a_foreach_table_is_one_group_with_its_slowest_stage_and_its_warning_first(folder, visit):
    script = (
        "case {file} in *17*) sleep 3;; *23*) seq 9000; echo warning: odd; seq 9000;; esac; echo >{stem}.o"
    )
    each_file(folder, 37, script)
    folder.doit("report:t")
    page = visit(folder, "t", 390, has_touch=True)
    names = page.locator("#stages svg .name").all_text_contents()
    assert sorted(names) == ["compile", "link", "manual_for_the_library", "prepare"]
    assert page.locator("#stages svg path").count() == 3
    fits = "boxes => boxes.every(g => g.querySelector('.name').getBBox().x > 0)"
    assert page.locator("#stages svg g").evaluate_all(fits)
    assert marked(page, "slowest") == marked(page, "warning") == ["compile"]
    slow, odd = "compile/source/unit_17.c", "compile/source/unit_23.c"
    assert f"prepare → {slow} → link" in text(page, "#critical-path") and slow in text(page, "#slowest")

    row(page, "compile").tap()
    members = page.locator("#stages details div.timeline:visible > span:first-child").all_inner_texts()
    assert len(members) == 37 and members[:2] == ["source/unit_23.c", "source/unit_17.c"]
    assert text(page, ".timeline > .critical") == "prepare compile source/unit_17.c link"
    assert page.locator("#stages path.critical").count() == 2
    page.tap("#warnings summary")
    assert f"{odd} warning: odd" in text(page, "#warnings") and "odd 1 2" in text(page, "#warnings pre")
    assert page.evaluate("document.documentElement.scrollWidth") == 390


@pytest.mark.parametrize("before, after", [(0, 500), (500, 500), (20_000, 20_000)])
@pytest.mark.parametrize("pool, part", [("program", "#failures"), ("verdict", "#verdicts")])
def test_an_error_is_shown_however_much_surrounds_it(folder, visit, before, after, pool, part):
    noise = "seq -f 'test_error_path_%g passed, with 0 errors, as it does on every run'"
    script = f"{noise} {before}; cat fault; {noise} {after}; exit 1"
    rule = shell("a", script, inputs=["fault"], outputs=["a"], pool=pool)
    folder.write({"rules/t.toml": rule, "fault": "a.c:3: \x1b[31merror\x1b[0m: no <b>tile</b>\n  see here\n"})
    assert "no <b>tile</b>\n  see here" in folder.doit("t/a", "report:t", status=1)
    page = visit(folder, "t")
    assert "a.c:3: error: no <b>tile</b> see here" in text(page, part)
    assert "a.c:3: error: no <b>tile</b>" in page.locator(f"{part} .error:visible").all_inner_texts()
    assert pool == "verdict" or "error: no <b>tile</b>" in row(page, "a").inner_text()
    assert page.locator(part).bounding_box()["height"] < 800


@pytest.mark.parametrize(
    "script, settings",
    [
        ("sleep 60", {"timeout": "2 seconds"}),
        ("sleep 60", {"timeout": "2 seconds", "pool": "verdict"}),
        ("sleep 2; exit 1", {}),
    ],
)
def test_a_failed_stage_has_its_time_and_a_red_bar(folder, visit, script, settings):
    folder.write({"rules/t.toml": shell("a", script, outputs=["a"], **settings)})
    folder.doit("t/a", "report:t", status=1)
    assert (seconds := folder.rows["a"]["seconds"]) >= 2
    page = visit(folder, "t")
    assert f"{seconds:.2f} s" in row(page, "a").inner_text()
    track, bar = row(page, "a").locator(".track"), row(page, "a").locator(".track i")
    assert bar.evaluate("bar => getComputedStyle(bar).backgroundColor") == RED
    length = float(text(page, ".ends.track").split()[-2])
    assert bar.bounding_box()["width"] / track.bounding_box()["width"] == pytest.approx(
        seconds / length, 0.05
    )


def test_a_group_says_how_many_of_its_stages_ran(project, visit):
    project.doit("build:vit")
    kernels = [name for name in project.rows if name.startswith("kernel/")]
    next(project.store.rglob(f"*{project.rows[kernels[0]]['key'][-40:]}*")).unlink()
    project.doit("build:vit", "report:vit")
    assert project.ran() == {kernels[0]}
    said = " ".join(row(visit(project, "vit"), "kernel").inner_text().split())
    assert f"kernel 1 of {len(kernels)} ran" in said and f"{len(kernels) - 1} local" in said


@pytest.mark.parametrize("rule", [CHAIN, ""], ids=["files", "only a verdict"])
def test_the_status_says_that_a_base_could_not_be_had(chain, visit, rule):
    chain.write({"rules/t.toml": rule + shell("test", "true", pool="verdict")})
    chain.doit("validate:t")
    chain.doit("report:t", "base=nope", status=1 if rule else 0)
    page = visit(chain, "t")
    assert text(page, "#status") == "not compared" and "not compared" in page.title()
