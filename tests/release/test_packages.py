"""A release's packages open whole, and give the same bits."""

import json

import numpy as np
from release.releases import for_each, since


def bits(file):
    with np.load(file) as arrays:
        return {name: (array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()}


@for_each("samples")
def test_a_package_gives_the_same_bits(release, contents, project, name):
    project.ipubuild("run", release / f"packages/{name}.ipupkg", *contents.samples[name], "-o", "out.npz")
    assert bits(project.path / "out.npz") == bits(release / f"packages/{name}.npz")


@for_each("samples")
def test_a_package_inspects_the_same(release, facts, project, name):
    now = json.loads(project.ipubuild("inspect", release / f"packages/{name}.ipupkg", "--json"))
    then = facts["inspected"][name]
    counted = "modelled_cycles", "cycles_by_operation"
    assert {field: now.get(field) for field in then.keys() - counted} == {
        f: then[f] for f in then.keys() - counted
    }
    # Its exchanges are counted at today's price, which is never lower.
    before, after = (each["cycles_by_operation"] for each in (then, now))
    assert {name: row["compute"] for name, row in after.items()} == {
        n: row["compute"] for n, row in before.items()
    }
    assert all(after[name]["exchange"] >= row["exchange"] for name, row in before.items())
    assert (
        then["modelled_cycles"] <= now["modelled_cycles"] == sum(sum(row.values()) for row in after.values())
    )


@since("e314566")
def test_a_program_that_loads_the_packages_gets_the_same_values(release, facts, project):
    assert json.loads(project.python("use.py", release / "packages")) == facts["loaded"]
