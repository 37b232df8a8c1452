# TEMPORARY
from evalmatrix.render.comparison import print_comparison as print_comparison
