"""`kneemetry` with shadow runs at normal priority, so that their tests also finish on a fully loaded machine."""

import multiprocessing
import sys

PROGRAM = (sys.executable, __file__)

if multiprocessing.current_process().name == "worker":  # Each role's process imports this file again.
    from kneemetry.concurrency import isolated_process

    isolated_process._lower_priority = lambda pid, idle_priority: None

if __name__ == "__main__":
    from kneemetry.cli import app

    app()
