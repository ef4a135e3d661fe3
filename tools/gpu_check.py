"""Builds onnx-ext for the GPU that is present, tests and times it there, and writes a report.

It installs the checkout into the running Python, and needs no network if ONNXRUNTIME_INCLUDE_DIR
and HIGHWAY_INCLUDE_DIR are set. The steps' time limits add up to less than 8 minutes.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

ROOT = Path(__file__).resolve().parent.parent
PYTHON = [sys.executable, "-m"]
DEADLINE = 470
WORKLOADS = (
    "^(spatial transformer|frame warp|feature warp(, channels last|, float16)?|deformable.*|"
    "correlation.*|volume.*|cubic|nearest|area.*degree|multilabel, .* of ....+|"
    "cross entropy(, vocabulary|, segmentation|, bfloat16)?)$"
)


def steps(rehearsal: bool) -> list[tuple[str, list[str], int]]:
    """Each step's name, command and seconds."""
    device, tests = ("cpu", "baseline") if rehearsal else ("cuda", "cuda")
    pytest = [*PYTHON, "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    subset = [*pytest, "tests/kernels", "-k", f"torch-{tests} and (any_shape or span_tasks)"]

    def sanitized(tool: str) -> list[str]:
        options = ["--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=onnx_ext"]
        return subset if rehearsal else ["compute-sanitizer", *options, *subset]

    install = ["install", "--no-build-isolation", "--no-deps", "--no-index", "-e", "."]
    workers = ["-n", "auto", "--maxprocesses", "8"]
    only = "^spatial transformer$" if rehearsal else WORKLOADS
    return [
        ("build", [*PYTHON, "pip", *install, "-C", "build-dir=build/gpu"], 90),
        ("info", [*PYTHON, "onnx_ext", "info"], 10),
        (
            "tests",
            [*pytest, *workers, "tests/kernels", "tests/test_cuda.py", "-k", f"{tests} or cuda"],
            70,
        ),
        ("memcheck", sanitized("memcheck"), 45),
        ("racecheck", sanitized("racecheck"), 55),
        (
            "benchmark",
            [
                *PYTHON,
                "benchmarks",
                "operators",
                "--device",
                device,
                "--only",
                only,
                "--rounds",
                "3",
            ],
            200,
        ),
    ]


def main(
    report: Path = Path("out/gpu-report.md"),
    rehearse: Annotated[
        bool,
        typer.Option(help="Without a GPU: build for sm_90, run on the CPU, and take any time."),
    ] = False,
) -> None:
    import torch

    if not rehearse and not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU here. --rehearse runs the same steps on the CPU.")
    gpu = "none: a rehearsal on the CPU" if rehearse else torch.cuda.get_device_name()
    major, minor = (9, 0) if rehearse else torch.cuda.get_device_capability()
    environment = os.environ | {"ONNX_EXT_CUDA": f"{major}{minor}"}
    # Without PyTorch's caching, every tensor is an allocation whose bounds memcheck knows.
    uncached = environment | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}

    report.parent.mkdir(parents=True, exist_ok=True)
    sections, verdicts = [f"# GPU check\n\nGPU: {gpu}. PyTorch {torch.__version__}.\n"], {}
    end = time.monotonic() + DEADLINE
    plan = steps(rehearse)
    for index, (name, command, _) in enumerate(plan):
        start = time.monotonic()
        seconds = end - start - sum(later[2] for later in plan[index + 1 :])  # and what was saved
        try:
            done = subprocess.run(
                command,
                cwd=ROOT,
                env=uncached if name == "memcheck" else environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=None if rehearse else seconds,
                check=False,
            )
            verdicts[name], output = "failed" if done.returncode else "passed", done.stdout
        except subprocess.TimeoutExpired as error:
            verdicts[name], output = "ran out of time", error.stdout or b""
        except FileNotFoundError as error:
            verdicts[name], output = "failed", str(error).encode()
        heading = f"{name}: {verdicts[name]}, {time.monotonic() - start:.0f} s"
        print(heading, flush=True)
        sections.append(f"## {heading}\n\n```\n{output.decode(errors='replace')[-12000:]}```\n")
        report.write_text("\n".join(sections))
        if verdicts["build"] != "passed":
            break
    print(f"Wrote {report}")
    sys.exit(set(verdicts.values()) != {"passed"})


if __name__ == "__main__":
    typer.run(main)
