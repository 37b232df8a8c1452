"""How far to believe the judge and the simulated user: calibrate, label, override and review."""
