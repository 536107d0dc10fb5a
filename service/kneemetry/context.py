"""The dependencies that each process creates once at start-up."""

from collections.abc import Callable
from datetime import UTC, datetime

from kneemetry.config.settings import Settings
from kneemetry.db.database import Database
from kneemetry.db.file_store import FileStore
from kneemetry.db.metrics import Metrics


class AppContext:
    """The settings, database, file store and metrics of one process.

    Code that needs only one of them takes that one. Repositories never take the context.
    """

    def __init__(self, settings: Settings, clock: Callable[[], datetime] = lambda: datetime.now(UTC)) -> None:
        self.settings = settings
        self.metrics = Metrics()
        self.file_store = FileStore(settings.data_dir, settings.reserve_gb)
        self.database = Database(settings, self.file_store.incoming_directory, clock)
