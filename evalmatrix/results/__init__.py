"""Results as DataFrames, and the statistics on them."""
