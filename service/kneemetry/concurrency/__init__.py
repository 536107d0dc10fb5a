"""The task queue, periodic threads and isolated child processes."""
