# TEMPORARY
from evalmatrix.render.analysis import Analysis as Analysis
