"""Benchmarks of each feature and interface. docs/performance.md describes the method and lists the results."""

import os
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # Provides `factories` and `peers`.

# Exclude the virtual environment from PATH, because pynetdicom installs scripts with the names of DCMTK's programs.
# Add the directories in which Debian installs server programs.
_PATH_DIRECTORIES = [
    directory for directory in os.get_exec_path() if not Path(directory).with_name("pyvenv.cfg").exists()
]
os.environ["PATH"] = os.pathsep.join(
    [*_PATH_DIRECTORIES, "/usr/sbin", *map(str, Path("/usr/lib/postgresql").glob("*/bin"))]
)

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # As the kneemetry command does. It must precede the import of NumPy.
