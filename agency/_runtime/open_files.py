"""Staying within the number of files and sockets that a process may have open."""

import sys


def most_at_once(wanted: int, *, files_each: int) -> int:
    """Return `wanted`, or as many as fit if each must leave room for this many open files."""
    if sys.platform == "win32":
        return wanted
    import resource

    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return wanted if files == resource.RLIM_INFINITY else max(1, min(wanted, files // files_each))
