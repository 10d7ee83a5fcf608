import functools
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


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs the extra `browser`")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("there is no chromium on PATH")
    with playwright.sync_playwright() as driver:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-quic"]
        yield driver.chromium.launch(executable_path=chromium, args=offline)


@pytest.fixture(scope="module")
def window(browser):
    """Gives the window that has these options. A new one costs three times as much as a tab."""
    return functools.cache(browser.new_context)


@pytest.fixture
def visit(window):
    """Opens a report. The test fails if its script throws, or its policy blocks anything."""
    pages, faults = [], []

    def opened(project, stem, width=1280, **options):
        pages.append(page := window(**options).new_page())
        page.set_viewport_size({"width": width, "height": 800})
        page.on("pageerror", faults.append)
        page.on("console", faults.append)
        page.goto((project.root / f"build/{stem}.report.html").as_uri())
        return page

    yield opened
    for page in pages:
        page.close()
    assert not faults
