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
    assert {field: now.get(field) for field in then} == then


@since("e314566")
def test_a_program_that_loads_the_packages_gets_the_same_values(release, facts, project):
    assert json.loads(project.python("use.py", release / "packages")) == facts["loaded"]
