# TEMPORARY
from evalmatrix.render.results import Results as Results
