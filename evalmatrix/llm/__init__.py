"""Model calls: one `complete()`, the transports under it, and the limiter and budget that it obeys."""
