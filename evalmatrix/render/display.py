# TEMPORARY
from evalmatrix.render.sections import sections_html as sections_html
