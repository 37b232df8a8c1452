# TEMPORARY
from evalmatrix.engine.cluster.packing import PackedExperiment

Parcel = PackedExperiment
