"""Results for people and CI systems to read."""
