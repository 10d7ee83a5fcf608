"""This repository's tasks: one target for each file in rules/, the tests and the benchmark."""

import subprocess
import sys

import ipubuild

DOIT_CONFIG = ipubuild.doit_config() | {"default_tasks": ["build"]}


def task_ipubuild():
    return ipubuild.tasks()


def task_test():
    """Run the test suite"""
    return {
        "actions": [[sys.executable, "-m", "pytest", "-q", "-n", "auto"]],
        "verbosity": 2,
        "io": {"capture": False},
    }


def task_bench():
    """Print the benchmark's figures: every section, or those named"""

    def bench(sections, runs):
        return subprocess.call([sys.executable, "-m", "bench", f"--runs={runs}", *sections]) == 0

    return {
        "actions": [bench],
        "pos_arg": "sections",
        "params": [{"name": "runs", "long": "runs", "type": int, "default": 5, "help": "runs in a median"}],
        "verbosity": 2,
        "io": {"capture": False},
    }
