# TEMPORARY
from evalmatrix.render.results import load_baseline as load_baseline
from evalmatrix.results.comparison import compare as compare
