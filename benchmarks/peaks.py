"""The peak memory of a process, and a process for each measurement."""

import multiprocessing.pool
import resource
import sys


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def fresh_processes() -> multiprocessing.pool.Pool:
    """Runs each task in a new process. On Linux, a spawned one would start with this one's peak."""
    return multiprocessing.get_context("forkserver").Pool(1, maxtasksperchild=1)
