"""The wire formats. Each has `encode(request, target)` and a `Reader`, and does no I/O."""
