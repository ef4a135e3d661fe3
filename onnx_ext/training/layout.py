"""The training model's format, which docs/training-format.md describes."""

import dataclasses
import json
from typing import Self

import onnx_ir as ir

FORMAT_VERSION = 1
_VERSION_KEY, _MANIFEST_KEY = "onnx_ext.training.version", "onnx_ext.training.manifest"

# Inputs that the session keeps on the host.
SETTINGS, KEY = "settings", "key"
RATE_COLUMN, STEP_COLUMN = 0, 1

# Outputs.
LOSS, DENOMINATOR, HEALTH, EVAL_LOSS = "loss", "denominator", "health", "eval/loss"

# Prefixes.
MODEL, CRITERION, OPTIMIZER = "model/", "criterion/", "optimizer/"
NEXT, GRADIENT, PREDICTION = "next/", "gradient/", "eval/output/"


@dataclasses.dataclass
class Manifest:
    """What the graph alone does not say."""

    batch: list[str]  # the inputs that a step takes, in order, the target last
    parameters: list[str]  # those that are trained, one for each row of the settings
    groups: list[int]  # each one's parameter group
    rate_ratios: list[float]  # each group's learning rate, over the first group's
    state_dict: dict[str, str]  # PyTorch's names, to the inputs that hold them; tied ones share
    predictions: list[str] | int | None  # the keys of a dict, a tuple's length, or one tensor
    mean: bool  # whether the loss is a mean over `denominator`, or a sum

    def write(self, model: ir.Model) -> None:
        model.metadata_props[_VERSION_KEY] = str(FORMAT_VERSION)
        model.metadata_props[_MANIFEST_KEY] = json.dumps(dataclasses.asdict(self))

    @classmethod
    def read(cls, model: ir.Model, name: str) -> Self:
        check_version(model.metadata_props.get(_VERSION_KEY), name, "training model")
        return cls(**json.loads(model.metadata_props[_MANIFEST_KEY]))

    @staticmethod
    def erase(model: ir.Model) -> None:
        del model.metadata_props[_VERSION_KEY], model.metadata_props[_MANIFEST_KEY]


def check_version(version: str | None, name: str, kind: str) -> None:
    if version is None:
        raise ValueError(f"{name!r} is not an onnx-ext {kind}")
    if version != str(FORMAT_VERSION):
        raise ValueError(
            f"{name!r} is a {kind} of format {version}, and this release reads format "
            f"{FORMAT_VERSION}: upgrade onnx-ext"
        )
