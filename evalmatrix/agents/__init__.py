"""The agent under test, with one adapter for each kind. `load.py` says how to add one."""
