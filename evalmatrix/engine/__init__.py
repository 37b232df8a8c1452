"""Plays and judges cases, for `run`, `audit` and `replay` alike."""
