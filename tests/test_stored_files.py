"""Files that release 0.1.0 wrote. Every later release must open them, so never write them again.

`recorded.npz` has a batch, and what PyTorch and that release gave for it.
"""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import onnx_ext

FOLDER = Path(__file__).parent / "data/0.1.0"
RECORDED = np.load(FOLDER / "recorded.npz")


@pytest.mark.parametrize("kind", [onnx_ext.InferenceSession, onnxruntime.InferenceSession])
def test_an_exported_model(kind):
    session = kind(FOLDER / "model.onnx", providers=["CPUExecutionProvider"])
    outputs = session.run(None, {name: RECORDED[name] for name in ("images", "labels", "lists")})
    np.testing.assert_allclose(outputs, RECORDED["pytorch_losses"], rtol=1e-4)


@pytest.mark.parametrize("resumed", [False, True])
def test_a_training_model_and_its_checkpoint(resumed):
    trainer = onnx_ext.TrainingSession(FOLDER / "train.onnx", accumulate=2)
    if resumed:
        trainer.load_checkpoint(FOLDER / "checkpoint.safetensors")
    assert trainer.batches == (3 if resumed else 0)
    expected = RECORDED["training_losses"][trainer.batches :]
    losses = [trainer.step(RECORDED["images"], RECORDED["labels"]) for _ in expected]
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
