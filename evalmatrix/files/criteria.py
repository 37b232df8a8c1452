from evalmatrix.files.entries import load_criteria as load_criteria  # TEMPORARY
