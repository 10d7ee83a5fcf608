import shutil

import pytest
from projects import Folder

from ipubuild.init import init


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """A new project with `vit` built. Tests only read it."""
    root = tmp_path_factory.mktemp("built")
    list(init(root))
    folder = Folder(root)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("IPUBUILD_CACHE_DIR", raising=False)
        patch.delenv("IPUBUILD_REMOTE", raising=False)
        folder.doit("build:vit")
    return folder


@pytest.fixture
def project(built, tmp_path):
    """A copy of it, whose store saves compiling the kernels again."""
    return Folder(shutil.copytree(built.root, tmp_path / "mön projet"))
