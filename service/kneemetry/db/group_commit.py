"""Group commit: the writes of several threads share one transaction and one fsync."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any

from sqlalchemy import Connection


class GroupCommit:
    """Batches concurrent operations without adding a delay.

    If no transaction is in progress, the calling thread runs all pending operations in a new one.
    """

    def __init__(self, begin_transaction: Callable[[], AbstractContextManager[Connection]]) -> None:
        self._begin_transaction = begin_transaction
        self._pending: dict[Future[Any], Callable[[Connection], Any]] = {}
        self._commit_finished, self._is_committing = threading.Condition(), False

    def run_operation[T](self, operation: Callable[[Connection], T]) -> T:
        """Run `operation` and return its result after the commit.

        An exception in any operation rolls back the batch, and is raised in every thread of the batch.
        """
        future: Future[T] = Future()
        with self._commit_finished:
            self._pending[future] = operation
            self._commit_finished.wait_for(lambda: future.done() or not self._is_committing)
            if future.done():
                return future.result()
            operations, self._pending, self._is_committing = self._pending, {}, True
        try:
            self._commit_operations(operations)
        finally:
            with self._commit_finished:
                self._is_committing = False
                self._commit_finished.notify_all()
        return future.result()

    def _commit_operations(self, operations: dict[Future[Any], Callable[[Connection], Any]]) -> None:
        try:
            with self._begin_transaction() as connection:
                results = [operation(connection) for operation in operations.values()]
        except BaseException as error:  # noqa: BLE001  Each waiting thread re-raises it.
            for future in operations:
                future.set_exception(error)
        else:
            for future, result in zip(operations, results, strict=True):
                future.set_result(result)
