"""Plays and judges cases, for `run`, `explore`, `audit` and `replay` alike."""
