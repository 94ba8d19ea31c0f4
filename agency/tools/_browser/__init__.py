"""The parts of `Browser`."""
