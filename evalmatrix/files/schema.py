from evalmatrix.files.experiment import json_schema as json_schema  # TEMPORARY
