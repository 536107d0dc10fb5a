"""Avoidance of unused imports. Most of a listener's memory is imported code, not image data."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

_DEFERRED_IMPORTS = ("cv2", "onnxruntime")
"""The listener's dependencies import these, but call them only to measure."""
DOWNLOAD_IMPORTS = ("requests", "tqdm")
"""pydicom imports these if they are installed, only to download its example files."""
_OPTIONAL_IMPORTS = (*DOWNLOAD_IMPORTS, "PIL", "gdcm", "jpeg_ls", "opentelemetry", "yaml")
"""pydicom, kombu and redis import these whenever they are installed. The listener uses none of them."""


class _LazyModule(ModuleType):
    """A placeholder that imports the real module on the first attribute access.

    `importlib.util.LazyLoader` is unsuitable, because an `import` statement makes it load the module.
    """

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if sys.modules.get(self.__name__) is self:
            sys.modules.pop(self.__name__, None)
        return getattr(import_module(self.__name__), name)


def defer_unused_imports() -> None:
    """Defer or block the imports that the listener does not use. Call this before importing the analyses."""
    for name in _DEFERRED_IMPORTS:
        sys.modules.setdefault(name, _LazyModule(name))
    for name in _OPTIONAL_IMPORTS:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]


@contextmanager
def block_imports(names: Iterable[str]) -> Iterator[None]:
    """Make the import of each of `names` raise ImportError in the block, unless that module is already imported."""
    blocked_names = [name for name in names if name not in sys.modules]
    sys.modules.update(dict.fromkeys(blocked_names))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in blocked_names:
            del sys.modules[name]
