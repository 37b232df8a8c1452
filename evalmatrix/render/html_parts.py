from evalmatrix.render.notebook import block as block  # TEMPORARY
from evalmatrix.render.notebook import conversation_html as conversation_html  # TEMPORARY
from evalmatrix.render.notebook import table as table  # TEMPORARY
from evalmatrix.render.notebook import tag as tag  # TEMPORARY
