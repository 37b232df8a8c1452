from evalmatrix.render.console import table_of as table_of  # TEMPORARY
from evalmatrix.render.wording import dollars as dollars  # TEMPORARY
