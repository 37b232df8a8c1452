from evalmatrix.assist.generate import Generated as Generated  # TEMPORARY
from evalmatrix.assist.harden import MOST_ADVISED as MOST_ADVISED  # TEMPORARY
from evalmatrix.assist.harden import Hardening as Hardening  # TEMPORARY
