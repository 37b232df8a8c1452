"""Playing cases on Dask workers. The driver keeps the store, the locks and the budget; workers only converse."""

from importlib.util import find_spec

from evalmatrix.errors import InputError

if not (find_spec("distributed") and find_spec("cryptography")):
    raise InputError("--workers and --scheduler need Dask: pip install 'evalmatrix[cluster]'")

from evalmatrix.engine.cluster.driver import ClusterRunner

__all__ = ["ClusterRunner"]
