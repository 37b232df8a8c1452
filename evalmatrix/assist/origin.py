from evalmatrix.engine.stored import experiment_of as experiment_of  # TEMPORARY
from evalmatrix.engine.stored import source_of as source_of
