# TEMPORARY
from evalmatrix.results.comparison import check_baseline as check_baseline
