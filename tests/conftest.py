"""Markers and fixtures shared by all tests.

`@pytest.mark.needs("dciodvfy")` skips a test if the program is missing; with --require-programs the test fails.
`@pytest.mark.slow` moves a test from `make test` to `make test-slow`.
"""

import gc
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest

SLOW_DIRECTORIES = {"e2e", "faults"}
SLOW_PROGRAMS = {"chromium", "glewlwyd", "Orthanc", "postgres", "redis-server"}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--require-programs", action="store_true", help="fail, not skip, where a program is missing")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "needs(*programs): the test runs these external programs")
    config.addinivalue_line("markers", "slow: run by `make test-slow`, not by `make test`")
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # On a busy machine, threads make a tiny network far slower to train.
    # pynetdicom installs scripts with the names of DCMTK's programs, and Debian's servers are not on the PATH.
    directories = [
        directory for directory in os.get_exec_path() if not Path(directory).with_name("pyvenv.cfg").exists()
    ]
    server_directories = ["/usr/sbin", *map(str, Path("/usr/lib/postgresql").glob("*/bin"))]
    os.environ["PATH"] = os.pathsep.join(directories + server_directories)


def list_required_programs(item: pytest.Item) -> list[str]:
    return [name for mark in item.iter_markers("needs") for name in mark.args]


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects by marker.
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if item.path.parent.name in SLOW_DIRECTORIES or SLOW_PROGRAMS.intersection(list_required_programs(item)):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish() -> None:
    gc.freeze()  # Otherwise every full collection traverses the objects of PyTorch and all other imported modules.


def pytest_runtest_setup(item: pytest.Item) -> None:
    missing_programs = [name for name in list_required_programs(item) if not shutil.which(name)]
    if missing_programs:
        abort_test = pytest.fail if item.config.getoption("--require-programs") else pytest.skip
        abort_test(f"needs {', '.join(missing_programs)}")


@pytest.fixture(autouse=True, scope="session")
def _isolate_settings() -> Iterator[None]:
    """Unset the developer's KNEEMETRY_ variables, so that no test uses a real database or PACS."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.upper().startswith("KNEEMETRY_")]:
            patch.delenv(name)
        yield


@pytest.fixture(autouse=True)
def _restore_umask() -> Iterator[None]:
    """Restore the umask, which a command changes when a test invokes it in this process."""
    previous = os.umask(0o022)
    yield
    os.umask(previous)


@pytest.fixture(scope="session")
def postgres_server() -> Iterator[str]:
    import peers

    with peers.run_postgres() as url:
        yield url


@pytest.fixture
def postgres_url(postgres_server: str) -> str:
    """The URL of an empty database. A test that uses it must be marked `needs("postgres")`."""
    import psycopg

    with psycopg.connect(postgres_server, autocommit=True) as connection:
        connection.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    return postgres_server


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.needs("postgres"))])
def database_url(request: pytest.FixtureRequest) -> str | None:
    """The `database_url` setting for SQLite (None) and for PostgreSQL."""
    return request.getfixturevalue("postgres_url") if request.param == "postgresql" else None
