"""Unpacks Brotli's source from PyPI into src/, with this Python's headers for the binding."""

import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent

with tempfile.TemporaryDirectory() as folder:
    download = ["download", "--quiet", "--no-deps", "--no-binary", "brotli", "--dest", folder]
    subprocess.run([sys.executable, "-m", "pip", *download, "-r", HERE / "requirements.txt"], check=True)
    (archive,) = Path(folder).glob("*.tar.gz")
    shutil.rmtree(HERE / "src", ignore_errors=True)
    (HERE / "src").mkdir()
    subprocess.run(["tar", "-xzof", archive, "--strip-components=1", "-C", HERE / "src"], check=True)
shutil.copytree(sysconfig.get_path("include"), HERE / "src/python/include")
