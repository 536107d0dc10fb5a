"""The threads on which the analyses and their networks run."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import cast


class InferenceThreadPool:
    """Maps functions over items on `thread_count` threads.

    A network runs one image per thread. For networks of this size, that is faster than intra-operator parallelism.
    """

    def __init__(self, thread_count: int) -> None:
        self._thread_count, self._thread_state = thread_count, threading.local()
        self._executor = ThreadPoolExecutor(thread_count, "inference", setattr, (self._thread_state, "is_worker", True))

    def map_parallel[T, U](self, function: Callable[[T], U], items: Iterable[T]) -> list[U]:
        """Return the results in the order of `items`, or raise the exception of the first item that fails.

        `function` may call this method. A worker thread then runs the items that no idle thread has started, so nested
        calls cannot deadlock.
        """
        arguments = list(items)
        if min(self._thread_count, len(arguments)) <= 1:
            return list(map(function, arguments))
        futures = [self._executor.submit(function, argument) for argument in arguments]
        if hasattr(self._thread_state, "is_worker"):
            futures = [
                _run_inline(function, argument) if future.cancel() else future
                for future, argument in zip(futures, arguments, strict=True)
            ]
        wait(futures)
        return [future.result() for future in futures]

    def run_pair[T, U](self, first: Callable[[], T], second: Callable[[], U]) -> tuple[T, U]:
        """Call `first` and `second` concurrently, like `map_parallel`, and return both results."""
        return cast("tuple[T, U]", tuple(self.map_parallel(lambda function: function(), (first, second))))


def _run_inline[T, U](function: Callable[[T], U], argument: T) -> Future[U]:
    future = Future[U]()
    try:
        future.set_result(function(argument))
    except Exception as error:  # noqa: BLE001  `Future.result` raises it.
        future.set_exception(error)
    return future
