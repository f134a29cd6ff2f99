"""Run aiocl's jobs on a Dask cluster, with one `Runtime` on each worker."""

from importlib.util import find_spec as _find_spec

if _find_spec("distributed") is None:
    raise ModuleNotFoundError(
        "aiocl.dask needs Dask's scheduler. Install aiocl's \"dask\" extra, "
        "or run: pip install distributed",
        name="distributed",
    )

from aiocl._features.dask.blocks import map_blocks
from aiocl._features.dask.maps import imap, map
from aiocl._features.dask.sharing import Shared, share
from aiocl._features.dask.worker import RuntimePlugin

__all__ = ["RuntimePlugin", "Shared", "imap", "map", "map_blocks", "share"]
