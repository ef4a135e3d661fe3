"""Times a case, and holds the result against its goal."""

import dataclasses
import math
import threading

import psutil
import torch

from . import contenders
from .cases import Case
from .contenders import EAGER, ORT, OURS_ORT, OURS_TORCH
from .timing import Job, memory_job, on_gpu, race

_TINY = 100e-6  # a peer this fast is all overhead, and is compared within its own host
_TINY_ALLOWANCE = 25e-6  # in PyTorch


@dataclasses.dataclass
class Result:
    name: str
    family: str
    direction: str  # "forward" or "gradient"
    times: dict[str, float]
    bytes: int
    memory_time: float
    scratch: int  # the most memory that our call holds beside its outputs

    @property
    def ours(self) -> dict[str, float]:
        return {k: t for k, t in self.times.items() if k in (OURS_ORT, OURS_TORCH)}

    @property
    def best_peer(self) -> float:
        return min((t for k, t in self.times.items() if k not in self.ours), default=math.nan)

    def allowed(self, interface: str) -> float:
        """The time that would just meet the goal."""
        if on_gpu():
            if self.family == "loss" and self.bytes > 50e6:
                return self.memory_time / 0.85
            return self.best_peer / (20 if self.family == "multilabel" else 1)
        if self.best_peer < _TINY:
            if interface == OURS_ORT:
                return self.times.get(ORT, self.best_peer)
            return self.times.get(EAGER, self.best_peer) + _TINY_ALLOWANCE
        if self.family == "loss":
            return max(self.best_peer / 2, 1.2 * self.memory_time)
        return self.best_peer / (50 if self.family == "multilabel" else 2)

    @property
    def margin(self) -> float:
        """At least 1 where both interfaces meet the goal."""
        return min(self.allowed(interface) / t for interface, t in self.ours.items())


def _scratch(job: Job, outputs: int) -> int:
    """Samples resident memory during one call, which is exact enough for what is large."""
    if on_gpu():
        torch.cuda.reset_peak_memory_stats()
        job()
        return max(0, torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() - outputs)
    process, done = psutil.Process(), threading.Event()
    seen = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(1e-4):
            seen.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    job()
    done.set()
    watcher.join()
    return max(0, max(seen) - seen[0] - outputs)


def measure(name: str, case: Case, compiled: bool, rounds: int, between: bool) -> list[Result]:
    output = case.ours(*case.inputs).nbytes
    gradients = sum(x.nbytes for x in case.inputs[: case.learned])
    neighbour = torch.ones(1 << 18)
    results = []
    for direction, make, read, written in (
        ("forward", contenders.forward_jobs, case.read, output),
        ("gradient", contenders.gradient_jobs, case.read + output, gradients),
    ):
        jobs = make(case, compiled)
        contenders.check(case, jobs, direction == "gradient")
        scratch = _scratch(jobs[OURS_TORCH], written)
        jobs["memory"] = memory_job(read, written)
        times = race(jobs, rounds, between=neighbour.relu if between else None)
        limit = times.pop("memory")
        results.append(Result(name, case.family, direction, times, read + written, limit, scratch))
    return results
