"""A release's packages open whole, and give the same bits."""

import json

import numpy as np
import pytest
from release.checkout import SAMPLES


def bits(file):
    with np.load(file) as arrays:
        return {name: (array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_package_gives_the_same_bits(release, project, name):
    project.ipubuild("run", release / f"packages/{name}.ipupkg", *SAMPLES[name], "-o", "out.npz")
    assert bits(project.path / "out.npz") == bits(release / f"packages/{name}.npz")


@pytest.mark.parametrize("name", SAMPLES)
def test_a_package_inspects_the_same(release, facts, project, name):
    now = json.loads(project.ipubuild("inspect", release / f"packages/{name}.ipupkg", "--json"))
    then = facts["inspected"][name]
    assert {field: now.get(field) for field in then} == then
