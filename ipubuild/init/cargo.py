"""The rule for a cargo package or workspace."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ipubuild.core.tables import read_toml
from ipubuild.init.survey import Rule, Unknown, ask

FILES = ("Cargo.toml",)
_CONFIGS = [".cargo/config", ".cargo/config.toml"]  # In the order that cargo prefers them.
_PRODUCTS = {"bin": "{}", "cdylib": "lib{}.so", "dylib": "lib{}.so", "staticlib": "lib{}.a"}
_PARTS = {"lib": "lib{}.rlib", "rlib": "lib{}.rlib", "proc-macro": "lib{}.so"}


def draft(root: Path, left_out: list[str]) -> Rule:
    run = ["cargo", "build", "--offline", "--release", "--target-dir=target"]
    return Rule(run, left_out, optional=[*_CONFIGS], scratch="target")


def complete(root: Path, rule: Rule) -> None:
    """The outputs are the programs and C libraries or, if there are none, the Rust libraries."""
    answer = json.loads(ask(root, "cargo", "metadata", "--offline", "--no-deps", "--format-version=1"))
    paths = [each.get("path") for package in answer["packages"] for each in package["dependencies"]]
    for path in filter(None, [answer["workspace_root"], *paths]):
        if not Path(path).resolve().is_relative_to(root):
            raise Unknown(f"the build needs {path}. Start the project in a folder that holds that too")
    members = answer.get("workspace_default_members", answer["workspace_members"])
    packages = [package for package in answer["packages"] if package["id"] in members]
    names = sorted(_files(packages, _PRODUCTS)) or sorted(_files(packages, _PARTS))
    rule.outputs = [
        str(Path("target", triple, "release", name)) for triple in _triples(root) for name in names
    ]


def _files(packages: list[Any], forms: dict[str, str]) -> Iterator[str]:
    for package in packages:
        features = _default_features(package["features"])
        for target in package["targets"]:
            if features.issuperset(target.get("required-features", ())):
                for kind in forms.keys() & target["kind"]:
                    yield forms[kind].format(target["name"].replace("-", "-" if kind == "bin" else "_"))


def _default_features(features: dict[str, list[str]]) -> set[str]:
    enabled = ["default"]
    for name in enabled:
        enabled += [each for each in features.get(name, ()) if each not in enabled]
    return set(enabled)


def _triples(root: Path) -> list[str]:
    configs = [read_toml(root / name) for name in _CONFIGS if (root / name).is_file()]
    triples = configs[0].get("build", {}).get("target", "") if configs else ""
    names = [triples] if isinstance(triples, str) else triples
    return list(dict.fromkeys(_host(root) if name == "host-tuple" else name for name in names))


def _host(root: Path) -> str:
    return ask(root, "rustc", "--print", "host-tuple").strip()
