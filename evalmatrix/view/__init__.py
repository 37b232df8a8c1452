"""`evalmatrix view`: a store in the browser."""
