"""The `onnx-ext` command."""

import typer

from . import environment
from .library import library_path

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def _main() -> None:
    """Fast sampler and loss kernels for ONNX models."""


@app.command()
def info() -> None:
    """Show versions, the SIMD target, the built CUDA architectures and the usable providers."""
    for name, value in (environment.describe() | {"library": library_path()}).items():
        print(f"{name + ':':20}{value}")
