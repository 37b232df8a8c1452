from evalmatrix.render.terminal import print_summary as print_summary  # TEMPORARY
