"""From a transcript to a verdict: exact checks, the judge, and the verdict rules."""
