"""The agent under test, with one adapter for each kind."""
