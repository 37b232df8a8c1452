# TEMPORARY
from evalmatrix.results.formatting import json_data
from evalmatrix.results.formatting import percent as percent
from evalmatrix.results.formatting import points as points
from evalmatrix.results.formatting import some as some

plain = json_data
