"""The wire formats. Each module has `encode(request, target)` and a `Reader`, and does no I/O."""
