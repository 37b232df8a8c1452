"""Playing cases on Dask workers. The driver keeps the store, the locks and the meter; workers only converse.

Nothing here is a Dask task. The scheduler runs a task again when its worker dies, and again when the worker that holds
its result dies, which would repeat an agent's turns unseen. Each worker gets one out-of-band call, which Dask never
repeats, and two queues.
"""

from importlib.util import find_spec

from evalmatrix.errors import InputError

if not (find_spec("distributed") and find_spec("cryptography")):
    raise InputError("--workers and --scheduler need Dask: pip install 'evalmatrix[cluster]'")
