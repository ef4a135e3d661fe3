"""Results as a Markdown table and as a chart."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from .contenders import COMPILED, CUDNN, EAGER, ORT, OURS_ORT, OURS_TORCH
from .measure import Result
from .timing import on_gpu


def _timed() -> tuple[str, ...]:
    if on_gpu():
        return (OURS_TORCH, EAGER, CUDNN, COMPILED)
    return (OURS_ORT, OURS_TORCH, ORT, EAGER, COMPILED)


def header() -> str:
    numbers = (*_timed(), "ratio", "GB/s", "of limit", "scratch MB")
    return (
        f"| workload | pass | {' | '.join(numbers)} | goal |\n|---|---|{'---:|' * len(numbers)}---|"
    )


def _ratios(result: Result) -> list[float]:
    return [result.best_peer / result.ours[k] for k in (OURS_ORT, OURS_TORCH) if k in result.ours]


def row(result: Result) -> str:
    fastest, has_peer = min(result.ours.values()), not math.isnan(result.best_peer)
    cells = [
        result.name,
        result.direction,
        *(f"{result.times[k] * 1e3:.3g}" if k in result.times else "" for k in _timed()),
        " / ".join(f"{ratio:.1f}" for ratio in _ratios(result)) if has_peer else "",
        f"{result.bytes / fastest / 1e9:.0f}",
        f"{result.memory_time / fastest:.0%}",
        f"{result.scratch / 1e6:.0f}",
        "no peer"
        if not has_peer
        else "met"
        if result.margin >= 1
        else f"missed ({result.margin:.2f})",
    ]
    return f"| {' | '.join(cells)} |"


def summary(results: Sequence[Result]) -> str:
    raced = [r for r in results if not math.isnan(r.best_peer)]
    lines = [f"{sum(r.margin >= 1 for r in raced)} of {len(raced)} rows meet their goal."]
    samplers = [r for r in raced if r.family == "sampler"]
    if samplers:
        best = statistics.geometric_mean(ratio for r in samplers for ratio in _ratios(r))
        lines.append(f"The sampler, as a geometric mean: {best:.1f}x the best peer.")
    if stock := [r.times[ORT] / r.times[OURS_ORT] for r in samplers if ORT in r.times]:
        lines.append(f"In ONNX Runtime: {statistics.geometric_mean(stock):.1f}x its own kernel.")
    return " ".join(lines)


def chart(results: Sequence[Result], path: Path) -> None:
    """Each workload's speed over its best peer, through the slower of our two interfaces."""
    from matplotlib.figure import Figure

    raced = [r for r in results if r.best_peer >= 100e-6]
    names = list(dict.fromkeys(r.name for r in raced))
    figure = Figure(figsize=(8, 1 + 0.24 * len(names)), layout="constrained")
    axes = figure.subplots()
    for direction, shift in (("forward", -0.2), ("gradient", 0.2)):
        rows = [r for r in raced if r.direction == direction]
        places = [names.index(r.name) + shift for r in rows]
        lengths = [min(_ratios(r)) - 1 for r in rows]
        axes.barh(places, lengths, height=0.4, left=1, label=direction)
    axes.set(xscale="log", xlabel="times the speed of the best peer", ylim=(len(names), -1))
    ticks = [1, 2, 5, 10, 20, 50, 100, 200]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(names)), names)
    axes.grid(axis="x", alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)
