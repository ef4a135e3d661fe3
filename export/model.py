"""Exporting a model for inference."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch.utils import _pytree as pytree

from onnx_ext import _native, values
from onnx_ext.environment import CPU
from onnx_ext.files import PathLike, staged
from onnx_ext.graph import storage
from onnx_ext.graph.portable import attach_bodies
from onnx_ext.graph.pruning import unwire_unused_outputs
from onnx_ext.session import PlainSession

from .check import ExportError, disagreement, quiet_exporter, state_kept, to_numpy
from .dynamo import translation_table
from .simplify import simplify
from .stock_calls import FusedAffineGrids
from .torchscript import symbolics_registered


def export_model(
    model: Any,
    args: Any,
    path: PathLike,
    *,
    verify: bool = True,
    optimize: bool = True,
    external_data: bool | None = None,
    **options: Any,
) -> None:
    """Writes `model` as ONNX, with the sampler and the losses as this package's nodes.

    Other options are those of `torch.onnx.export`, `dynamo=False` included. The model is exported
    in the mode that it is in, and is left as it was.

    Args:
        verify: Run the file on `args`, and raise `ExportError` if it disagrees with PyTorch.
            `path` is then not written.
        optimize: Fold constants and drop dead nodes. No number changes.
        external_data: Keep the weights in `<path>.data`. By default, only if they must be.
    """
    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    with staged(path) as draft, _convert(model, args, options) as (converted, positions):
        if optimize:
            simplify(converted)
        unwire_unused_outputs(converted)
        attach_bodies(converted)
        storage.save(converted, draft, external_data)
        if verify:
            _verify(model, args, options, draft, positions)


@contextlib.contextmanager
def _convert(
    model: Any, args: tuple[Any, ...], options: dict[str, Any]
) -> Iterator[tuple[ir.Model, dict[str, int]]]:
    """Yields the graph, and which of the example's tensors feeds each of its inputs."""
    options = {"verbose": False, **options}
    if options.get("dynamo", True):
        table = translation_table() | (options.pop("custom_translation_table", None) or {})
        with state_kept(model), quiet_exporter(), FusedAffineGrids():
            program = torch.onnx.export(
                model, args, custom_translation_table=table, optimize=False, **options
            )
        assert program is not None
        yield program.model, {str(v.name): i for i, v in enumerate(program.model.graph.inputs)}
        return

    # This exporter drops unused inputs, so all get names by which to tell those that are left.
    names = list(options.get("input_names") or ())
    names += [f"input_{i}" for i in range(len(names), len(_tensors(args, options)))]
    options = {
        "training": torch.onnx.TrainingMode.PRESERVE,
        **options,
        "input_names": names,
        "custom_opsets": {_native.DOMAIN: 1, **(options.get("custom_opsets") or {})},
    }
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.onnx")
        with state_kept(model), symbolics_registered(), quiet_exporter():
            torch.onnx.export(model, args, str(file), **options)
        yield ir.load(file), {name: i for i, name in enumerate(names)}


def _tensors(args: tuple[Any, ...], options: dict[str, Any]) -> list[torch.Tensor]:
    leaves = pytree.tree_leaves((args, options.get("kwargs")))
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _verify(
    model: Any,
    args: tuple[Any, ...],
    options: dict[str, Any],
    file: Path,
    positions: dict[str, int],
) -> None:
    tensors = _tensors(args, options)
    session = PlainSession(file, providers=[CPU])
    feeds = {i.name: to_numpy(tensors[positions[i.name]]) for i in session.get_inputs()}
    actual = values.run(session, feeds)

    module = model.module() if isinstance(model, torch.export.ExportedProgram) else model
    copies = pytree.tree_map_only(torch.Tensor, torch.clone, (args, options.get("kwargs") or {}))
    with state_kept(module), torch.no_grad():
        if options.get("training") == torch.onnx.TrainingMode.EVAL:
            module.eval()
        results = pytree.tree_leaves(module(*copies[0], **copies[1]))
    expected = [torch.as_tensor(result) for result in results if result is not None]

    if len(actual) < len(expected):
        raise ExportError(
            f"the export has {len(actual)} outputs, but PyTorch gives {len(expected)}"
        )
    for output, ours, theirs in zip(session.get_outputs(), actual, expected, strict=False):
        if problem := disagreement(ours, theirs):
            hint = ""
            if getattr(module, "training", False):
                hint = ". The model is in train mode, where dropout is random: call model.eval()"
            raise ExportError(f"output {output.name!r} of the export {problem}{hint}")
