"""Timing work that runs asynchronously, and printing the results."""

import contextlib
import multiprocessing
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax

_PROCESSES = 5


class Job(NamedTuple):
    start: Callable[[], Any]
    """Queues the work once."""
    finish: Callable[[Any], Any] = jax.block_until_ready
    """Waits for what `start` returned."""
    compile_seconds: float | None = None
    peak_bytes: int | None = None
    """Device memory for one call: its inputs, outputs and temporaries."""


class Timing(NamedTuple):
    seconds: float
    """The median over the rounds, for one call."""
    spread: float
    """The slowest round less the fastest, as a share of the median."""


def compile_job(function: Callable[..., Any], *args: Any) -> Job:
    begin = time.perf_counter()
    compiled = jax.jit(function).lower(*args).compile()
    seconds = time.perf_counter() - begin
    memory: Any = compiled.memory_analysis()
    peak = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return Job(lambda: compiled(*args), compile_seconds=seconds, peak_bytes=peak)


def _measure_seconds_per_call(job: Job, calls: int) -> float:
    begin = time.perf_counter()
    for _ in range(calls - 1):
        job.start()
    job.finish(job.start())
    return (time.perf_counter() - begin) / calls


def time_interleaved(jobs: Mapping[str, Job], rounds: int = 5, round_seconds: float = 0.05) -> dict[str, Timing]:
    """Time each job in back-to-back calls. The jobs are interleaved, so clock rate drift affects all equally."""
    calls = {}
    for name, job in jobs.items():
        _measure_seconds_per_call(job, 1)
        calls[name] = max(2, round(round_seconds / _measure_seconds_per_call(job, 2)))
    samples = [[_measure_seconds_per_call(job, calls[name]) for name, job in jobs.items()] for _ in range(rounds)]
    return {
        name: Timing(statistics.median(times), (max(times) - min(times)) / statistics.median(times))
        for name, times in zip(jobs, zip(*samples, strict=True), strict=True)
    }


def print_header(title: str, columns: Sequence[str]) -> None:
    """Begin a Markdown table. Rows are printed as they are measured, so an interrupted run keeps them."""
    print(f"\n{title}\n")
    print_row(columns)
    print_row(["---"] * len(columns))


def print_row(cells: Sequence[object]) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_rows(prepare: Callable[[Any], Any], measure: Callable[[Any], Sequence[object]], cases: Sequence[Any]) -> None:
    """Prepare the cases in several processes at once, then measure each alone in the process that prepared it.

    Lowering a kernel holds the GIL, so threads would not parallelise it.
    """
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(_PROCESSES)]
        assignments = [(pools[i % _PROCESSES], case) for i, case in enumerate(cases)]
        for job in [pool.submit(_call_and_discard, prepare, case) for pool, case in assignments]:
            job.result()
        for pool, case in assignments:
            print_row(pool.submit(measure, case).result())


def _call_and_discard(function: Callable[[Any], Any], case: Any) -> None:
    function(case)
