"""A log of what was sent: `Logged` writes it, and `Log` reads it."""
