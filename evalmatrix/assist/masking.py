from evalmatrix.assist.rewording import Masked as Masked  # TEMPORARY
