from evalmatrix.files.yaml_text import write_entries as write_entries  # TEMPORARY
