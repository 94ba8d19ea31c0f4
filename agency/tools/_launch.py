"""A script: `_launch.py MAX_MEMORY PROGRAM ARGUMENT...` sets limits, then becomes the program."""

import os
import resource
import signal
import sys

_PR_SET_CHILD_SUBREAPER = 36

if __name__ == "__main__":
    if sys.platform == "linux":
        import ctypes

        # Orphans then stay among this process's descendants, where they can be found and stopped.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        limit = int(sys.argv[1]) if hard == resource.RLIM_INFINITY else min(int(sys.argv[1]), hard)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and a shell would inherit that.
    os.execvp(sys.argv[2], sys.argv[2:])
