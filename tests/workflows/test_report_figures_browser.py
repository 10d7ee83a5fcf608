"""The page's figures, and their charts over the commits."""

import re

import pytest

HOSTILE = "<img src=x onerror=alert(1)> &amp;"


@pytest.mark.parametrize("width", [1280, 390])
def test_each_figure_is_charted_over_the_commits(carded, visit, width):
    for cycles, subject in (1000, "Start"), (1500, HOSTILE), (1250, "Win some back"):
        carded.plan(cycles)
        carded.doit("lock:t", "accept=cycles")
        carded.commit(subject)
    carded.plan(2000)
    carded.doit("build:t", "report:t", "base=HEAD~2")
    page = visit(carded, "t", width)

    assert page.inner_text("#status") == "failed"
    assert "cycles of card/models/a.model is worse" in page.inner_text("#verdicts")
    name, *cells = page.locator("#figure-table tbody tr").first.locator("td").all_inner_texts()
    assert "cycles of card/models/a.model worse" in name
    assert cells == ["2,000", "+60.00% from 1,250", "+100.00% from 1,000"]

    assert page.locator(".trends figure").count() == 4
    chart = page.locator("figure", has_text="cycles of card/models/a.model")
    assert chart.locator(".scale span").all_inner_texts() == ["2,000", "1,000"]
    frame, dots = (
        chart.locator(".plot > svg").bounding_box(),
        [each.bounding_box() for each in chart.locator("circle").all()],
    )
    up, back, now = dots
    assert up["x"] < back["x"] < now["x"] < frame["x"] + frame["width"] <= width
    assert frame["y"] <= now["y"] < up["y"] < back["y"] < frame["y"] + frame["height"]

    chart.locator("summary").press("Enter")
    moves = chart.locator("details p").all_inner_texts()
    assert [re.findall(r"[-+][\d.]+%", move) for move in moves] == [["+60.00%"], ["-16.67%"], ["+50.00%"]]
    assert moves[2].endswith(HOSTILE)
    assert page.evaluate("document.documentElement.scrollWidth") <= width

    carded.plan(3000)
    carded.doit("report:t")
    page = visit(carded, "t", width)
    assert "cycles of card/models/a.model" in page.inner_text("#unmeasured")
    assert page.locator(".trends figure").count() == 4
