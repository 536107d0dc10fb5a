"""A size limit for the decoded pixels that all frames of a process retain."""

import threading
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any
from weakref import WeakKeyDictionary

from numpy.typing import NDArray

from kneemetry.heap import release_free_memory

_MIN_FREE_FRACTION = 0.1
"""An eviction visits all arrays, so it makes room for several."""


class PixelCache:
    """Arrays that are released with their owner, or oldest owner first if they exceed `max_bytes` in total."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._arrays: WeakKeyDictionary[Hashable, dict[int, NDArray[Any]]] = WeakKeyDictionary()
        self._lock, self._large_array_lock = threading.Lock(), threading.RLock()
        self._size_bound = 0
        """The total size, including arrays that have been released with their owner since the last eviction."""

    def get_array(self, owner: Hashable, level: int, size: int, load: Callable[[], NDArray[Any]]) -> NDArray[Any]:
        """Return the array of `owner` at the resolution `level`. On a miss, free `size` bytes and then call `load`.

        Arrays of more than half of `max_bytes` are loaded one at a time.
        """
        with self._large_array_lock if 2 * size > self.max_bytes else nullcontext():
            return self._get_or_load_array(owner, level, size, load)

    def _get_or_load_array(
        self, owner: Hashable, level: int, size: int, load: Callable[[], NDArray[Any]]
    ) -> NDArray[Any]:
        with self._lock:
            if (array := self._arrays.get(owner, {}).get(level)) is not None:
                return array
            if self._size_bound + size > self.max_bytes:
                self._evict_arrays(self.max_bytes - max(size, _MIN_FREE_FRACTION * self.max_bytes))
        array = load()
        with self._lock:
            self._arrays.setdefault(owner, {})[level] = array
            self._size_bound += array.nbytes
        return array

    def _evict_arrays(self, max_retained_bytes: float) -> None:
        sizes = {owner: sum(array.nbytes for array in arrays.values()) for owner, arrays in self._arrays.items()}
        self._size_bound = sum(sizes.values())
        for owner, size in sizes.items():
            if self._size_bound <= max_retained_bytes:
                break
            del self._arrays[owner]
            self._size_bound -= size
        if self._size_bound < sum(sizes.values()):
            release_free_memory()  # Each thread has its own heap, so the next array may not reuse the freed memory.
