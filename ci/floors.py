"""Installs the lowest version that pyproject.toml allows of each dependency, and runs tests that use them.

python ci/floors.py [NAME==VERSION ...]    An argument is tried in place of that dependency's floor.
"""

import os
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
EXTRAS = ("cluster", "photos", "test")
# Each dependency, and a test that uses it as the product does.
TESTS = {
    "attrs": "engine/test_codec.py",
    "blake3": "store/test_store.py",
    "boto3": "remote/test_networks.py::test_a_profile_gives_credentials_region_and_endpoint",
    "cattrs": "engine/test_codec.py",
    "distributed": "remote/test_cluster.py",
    "doit": "plugin/test_doit.py::test_explain_and_info_say_why_and_run_nothing",
    "filelock": "engine/test_commands.py::test_racing_builds_run_a_stage_once_and_agree",
    "huggingface_hub": "workflows/test_hub.py",
    "Jinja2": "workflows/test_report.py::test_it_shows_the_last_build_that_did_work_and_the_verdict",
    "ml_dtypes": "models/test_calibration.py",
    "numpy": "release/test_packages.py",
    "obstore": "remote/test_sharing.py::test_each_cloud_s_client_reads_and_writes",
    "onnx": "onnx_files/test_rules.py",
    "onnxruntime": "onnx_files/test_rules.py",
    "Pillow": "models/test_images.py",
    "pyfastcdc": "remote/test_chunks.py",
    "PyNaCl": "remote/test_trust.py::test_a_planted_result_is_ignored_and_cannot_block_a_signed_one",
    "rich": "plugin/test_doit.py::test_a_terminal_shows_bars_and_ctrl_c_leaves_nothing",
    "safetensors": "models/test_checkpoints.py",
    "scikit-image": "models/test_photos.py",
    "system-calls": "engine/test_filter.py",
    "threadpoolctl": "models/test_parallel.py",
    "time-machine": "gates/test_repro.py::test_inputs_outside_the_project_are_found_and_nothing_is_left",
    "tokenizers": "models/test_texts.py",
    "tomli": "workflows/test_user_files.py::test_deep_toml_is_refused",
    "urllib3": "remote/test_sharing.py::test_credentials_are_sent",
    "wasmtime": "release/test_packages.py",
    "watchfiles": "plugin/test_watch.py::test_it_builds_again_after_each_kind_of_change",
    "ziglang": "workflows/test_model_targets.py::test_a_graph_of_ones_own_with_saved_weights",
    "zstandard": "remote/test_trust.py::test_a_bomb_is_not_unpacked",
}


def floors(requirements):
    found = {}
    for requirement in requirements:
        if not (match := re.fullmatch(r"([\w.-]+)[>=]=([\w.]+)(,<[\w.]+)?", requirement)):
            sys.exit(f"{requirement} names no lowest version.")
        found[match[1]] = match[2]
    return found


def run(*command):
    ours = ("IPUBUILD_", "PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    if subprocess.run(command, cwd=ROOT, env=environment).returncode:
        sys.exit(f"Failed: {' '.join(map(str, command))}")


def main(replacements):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [requirement for extra in EXTRAS for requirement in project["optional-dependencies"][extra]]
    versions = floors([*project["dependencies"], *extras, *replacements])
    if untested := versions.keys() - TESTS.keys() - {"pytest", "pytest-xdist"}:
        sys.exit(f"ci/floors.py names no test for {', '.join(sorted(untested))}.")
    pins = [f"{name}=={version}" for name, version in versions.items()]
    print(*pins, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        run(sys.executable, "-m", "venv", folder)
        python = Path(folder) / "bin/python"
        install = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile"]
        run(*install, *pins)
        run(*install, "--no-deps", "--editable", ".")
        tests = [f"tests/{test}" for test in dict.fromkeys([*TESTS.values(), "plugin/test_exit.py"])]
        run(python, "-m", "pytest", "--quiet", "--numprocesses", "2", *tests)


if __name__ == "__main__":
    main(sys.argv[1:])
