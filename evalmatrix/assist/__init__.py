"""What to test next and what to fix: generate, harden, replay and variations."""
