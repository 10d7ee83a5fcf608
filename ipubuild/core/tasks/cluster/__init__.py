"""`scheduler=ADDRESS`: work on a Dask cluster."""

from importlib.util import find_spec

from ipubuild.core.errors import BuildError


def require_dask() -> None:
    if not find_spec("distributed"):
        raise BuildError("scheduler= needs Dask. Install it with: pip install 'ipubuild[cluster]'")
