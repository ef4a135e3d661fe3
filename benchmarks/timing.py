"""Clocks that are fair on a noisy machine."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

Job = Callable[[], Any]


def _turn(job: Job, seconds: float, between: Job | None) -> float:
    """The median of the calls that fit in `seconds`."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < end:
        if between:
            between()
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return statistics.median_low(times)


def race(
    jobs: Mapping[str, Job], rounds: int = 5, seconds: float = 0.04, between: Job | None = None
) -> dict[str, float]:
    """Each job's median time in seconds. The jobs take turns, since one round can be far off."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            time.sleep(0.03)  # the last job's threads stop spinning
            times[name].append(_turn(job, seconds, between))
    return {name: statistics.median(turns) for name, turns in times.items()}


def memory_job(read: int, written: int) -> Job:
    """Reads and writes that many bytes once, with PyTorch's plainest kernels."""
    copied = min(read, written) // 4
    source, target = torch.ones(read // 4), torch.ones(written // 4)
    steps = []
    if copied:
        steps.append(lambda a=source[:copied], b=target[:copied]: torch.neg(a, out=b))
    if read > written:
        steps.append(source[copied:].sum)
    elif written > read:
        steps.append(target[copied:].zero_)
    return lambda: [step() for step in steps]
