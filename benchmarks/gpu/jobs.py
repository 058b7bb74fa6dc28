"""Running jobs in separate processes: first all warm-ups concurrently, and then one measurement at a time."""

import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple


class Row(NamedTuple):
    """A line of the report. Two jobs can each give one of the times for the same `name`."""

    name: str
    seconds: float | None = None
    baseline_seconds: float | None = None
    note: str = ""
    is_failure: bool = False


#: Yields None once when it has compiled its kernels, and then the rows that it measures.
type Job = Callable[[], Iterable[Row | None]]


def _run_worker(name: str, job: Job, connection: Connection) -> None:
    """Send the rows of `job`. None ends each phase, and the second phase starts when the parent says so."""
    try:
        for row in job():
            connection.send(row)
            if row is None:
                connection.recv()
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        reason = str(error).strip().partition("\n")[0]
        connection.send(Row(name, note=f"{type(error).__name__}: {reason}", is_failure=True))
    connection.send(None)


class _Worker:
    def __init__(self, name: str, job: Job) -> None:
        context = multiprocessing.get_context("spawn")
        self.name = name
        self.has_failed = False
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(target=_run_worker, args=(name, job, child_connection))
        self._process.start()
        child_connection.close()

    def _receive_row(self, deadline: float) -> Row | None:
        try:
            if self._connection.poll(max(deadline - time.monotonic(), 0)):
                return self._connection.recv()
            return Row(self.name, note="timed out", is_failure=True)
        except (EOFError, ConnectionError):
            return Row(self.name, note="the process exited", is_failure=True)

    def finish_phase(self, deadline: float) -> Iterator[Row]:
        """Yield the rows of the current phase. After a failure the process is stopped."""
        while not self.has_failed and (row := self._receive_row(deadline)) is not None:
            if row.is_failure:
                self.has_failed = True
                self.stop()
            yield row

    def measure(self, deadline: float) -> Iterator[Row]:
        if not self.has_failed:
            with suppress(ConnectionError):  # `finish_phase` reports that the process has exited
                self._connection.send(None)
            yield from self.finish_phase(deadline)
            self.stop()

    def stop(self) -> None:
        self._process.kill()
        self._process.join()


def run_jobs(jobs: Mapping[str, Job], warmup_seconds: float, total_seconds: float) -> Iterator[Row]:
    """Yield the rows of `jobs`. One that raises, exits or exceeds a timeout gives a failure under its name."""
    start = time.monotonic()
    workers = [_Worker(name, job) for name, job in jobs.items()]
    try:
        for worker in workers:
            yield from worker.finish_phase(start + warmup_seconds)
        for worker in workers:
            yield from worker.measure(start + total_seconds)
    finally:
        for worker in workers:
            worker.stop()
