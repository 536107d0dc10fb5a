"""The active model bundles of a worker."""

from contextlib import suppress
from typing import Literal

from kneemetry.context import AppContext
from kneemetry.errors import ModelError
from kneemetry.inference import Models
from kneemetry.repositories import bundles


class ActiveModels(Models):
    """The bundles that the database marks as active. They change only in `refresh_bundles`, between jobs."""

    def __init__(self, context: AppContext, *, threads: int = 0) -> None:
        super().__init__(
            context.settings.device,
            bundles.get_active_directories(context.database, context.file_store),
            threads=threads,
        )
        self._context = context
        self._device = super().device

    @property
    def device(self) -> Literal["cpu", "cuda"]:
        return self._device

    def refresh_bundles(self) -> None:
        """Switch to the bundles that are now active.

        If a bundle cannot be loaded, only its own jobs fail, each with the reason. No other bundle is used instead.
        """
        self.set_overrides(bundles.get_active_directories(self._context.database, self._context.file_store))
        with suppress(ModelError):
            self._device = super().device
