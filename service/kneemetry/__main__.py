"""The entry point of the `kneemetry` command."""

import atexit
import gc

_GC_THRESHOLD = 20_000


def main() -> None:
    # Imports create many objects and almost no garbage, so collections during them and at exit are wasted.
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)
    # multiprocessing imports this module again in each role's process, and those processes do not need the CLI.
    from kneemetry.cli import app

    app(prog_name="kneemetry")


if __name__ == "__main__":
    main()
