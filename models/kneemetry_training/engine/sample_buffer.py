"""A ring buffer of synthesised examples on the training device.

A GPU consumes examples faster than CPUs synthesise them, so each example is sampled many times.
"""

import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

TRAINING_STREAM = 1
"""The first element of every training seed sequence. Evaluation data uses other values."""
_MAX_CONSECUTIVE_FAILURES = 3

Example = Sequence[NDArray[Any]]
ExampleGenerator = Callable[[np.random.Generator], Sequence[Example]]


def collate_examples(examples: Sequence[Example]) -> list[Tensor]:
    """Stack `examples` into one tensor per field."""
    return [torch.from_numpy(np.stack(column)) for column in zip(*examples, strict=True)]


class _SyntheticDataset(IterableDataset[list[Tensor]]):
    def __init__(self, generate_examples: ExampleGenerator, seed: int, start_step: int) -> None:
        self._generate_examples, self._seed, self._start_step = generate_examples, seed, start_step

    def __iter__(self) -> Iterator[list[Tensor]]:
        """Yield batches indefinitely. Skip rare degenerate shapes, but raise after `_MAX_CONSECUTIVE_FAILURES`."""
        worker, failure_count = get_worker_info(), 0
        rng = np.random.default_rng([TRAINING_STREAM, self._seed, self._start_step, worker.id if worker else 0])
        cv2.setNumThreads(0)
        while True:
            try:
                examples, failure_count = self._generate_examples(rng), 0
            except ArithmeticError, IndexError, ValueError, cv2.error:
                if (failure_count := failure_count + 1) == _MAX_CONSECUTIVE_FAILURES:
                    raise
                traceback.print_exc()
            else:
                yield collate_examples(examples)


class SampleBuffer:
    """Holds the last `capacity` examples from `generate_examples`, which returns a few equally shaped ones per call.

    `worker_count` forked processes call `generate_examples` continuously. With 0 workers, `refill` calls it. Each
    worker's NumPy generator is seeded from `seed`, the worker ID and `start_step`, the step at which a run resumes.
    """

    def __init__(
        self,
        generate_examples: ExampleGenerator,
        capacity: int,
        worker_count: int,
        device: torch.device,
        seed: int = 0,
        start_step: int = 0,
    ) -> None:
        pin_memory, context = device.type == "cuda", "fork" if worker_count else None
        loader = DataLoader(
            _SyntheticDataset(generate_examples, seed, start_step),
            None,
            num_workers=worker_count,
            pin_memory=pin_memory,
            multiprocessing_context=context,
        )
        self._batches = iter(loader)
        first_batch = next(self._batches)
        self._columns = [
            torch.zeros(capacity, *tensor.shape[1:], dtype=tensor.dtype, device=device) for tensor in first_batch
        ]
        self._size = torch.zeros((), device=device)
        self._closing = False
        self.generated_count = 0
        self._store_batch(first_batch)
        self._loader_thread = threading.Thread(target=self._load_batches, daemon=True) if worker_count else None
        if self._loader_thread:
            self._loader_thread.start()

    def refill(self, min_count: int = 0) -> None:
        """Block until `min_count` examples have been generated in total. Call this before each training step.

        Without workers, it calls `generate_examples` at least once. Raise `RuntimeError` if the workers have failed.
        """
        while True:
            if not self._loader_thread:
                self._store_batch(next(self._batches))
            elif not self._loader_thread.is_alive():
                raise RuntimeError("The thread that loads synthesised examples has stopped. See the traceback above.")
            if self.generated_count >= min_count:
                return
            time.sleep(0.05 if self._loader_thread else 0)

    def sample_batch(self, batch_size: int) -> list[Tensor]:
        """Return `batch_size` examples, sampled with replacement. A CUDA graph can capture this method."""
        indices = (torch.rand(batch_size, device=self._size.device) * (self._size - 0.5)).long()
        return [column[indices] for column in self._columns]

    def close(self) -> None:
        """Stop the thread that loads examples from the workers."""
        self._closing = True
        if self._loader_thread:
            self._loader_thread.join()

    def _load_batches(self) -> None:
        while not self._closing:
            self._store_batch(next(self._batches))

    def _store_batch(self, batch: Sequence[Tensor]) -> None:
        capacity, count = len(self._columns[0]), len(batch[0])
        start = min(self.generated_count % capacity, capacity - count)
        for column, tensor in zip(self._columns, batch, strict=True):
            column[start : start + count].copy_(tensor, non_blocking=True)
        self.generated_count += count
        self._size.fill_(min(self.generated_count, capacity))
