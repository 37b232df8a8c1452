"""What to test next and what to fix: explore, triage, generate, harden, replay and variations."""
