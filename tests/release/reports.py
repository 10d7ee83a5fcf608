"""Makes gate and compare reports with every kind of check: passed, failed, skipped and in error."""

import shutil
import subprocess


def write_reports(project):
    """Edits a built project, and leaves the reports in its build/."""
    project.doit("gate:bundle", "gate:tree")
    shutil.copytree(project.path / "build/files", project.path / "saved/files")
    project.doit("compare:files", "base=saved")

    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    sources = ["dodo.py", "counting.py", "shapes.py", "rules", "texts", "kit", "cache/policy.toml"]
    for arguments in ["init"], ["add", *sources], [*identity, "commit", "-m", "Base"]:
        subprocess.run(["git", *arguments], cwd=project.path, check=True, capture_output=True)
    project.replace("rules/bundle.toml", "4200000", "42")
    project.replace("rules/mlp.toml", "tokens = 16", "tokens = 24")
    project.write({"rules/files.toml": project.read("rules/files.toml") + "[gate]\nmisspelt = false\n"})
    project.doit("compare:bundle", "base=HEAD", status=1)
    for target in "mlp", "unsteady", "files":
        project.doit(f"gate:{target}", status=1)
