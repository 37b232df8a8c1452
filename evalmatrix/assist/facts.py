from evalmatrix.assist.similarity import check_kept as check_kept  # TEMPORARY
from evalmatrix.assist.similarity import facts_of as facts_of  # TEMPORARY
