"""Importing and calling the code that an experiment names, and leaving the host program as it was."""
