# TEMPORARY
from evalmatrix.render.sections import one_line as one_line
from evalmatrix.render.sections import print_sections as print_sections
