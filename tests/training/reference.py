"""PyTorch's own training step, to follow."""

import numpy as np
import torch
from onnx_ext.export import export_training

import onnx_ext


def open_trainer(folder, model, criterion, optimizer, example, accumulate=1, **options):
    export_training(model, criterion, optimizer, example, folder / "train.onnx", **options)
    return onnx_ext.TrainingSession(folder / "train.onnx", accumulate)


def pytorch_step(model, criterion, optimizer, batch, max_grad_norm=None):
    optimizer.zero_grad()
    loss = criterion(model(*batch[:-1]), batch[-1])
    loss.backward()
    if max_grad_norm:
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
    optimizer.step()
    return loss.item()


def assert_same_weights(trainer, model, tolerance=1e-5, for_statistics=None):
    actual, expected = trainer.state_dict(), model.state_dict()
    assert list(actual) == list(expected)
    for name, tensor in expected.items():
        allowed = for_statistics if for_statistics and "running" in name else tolerance
        np.testing.assert_allclose(actual[name], tensor, allowed, allowed, err_msg=name)


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_array_equal(first[name], second[name], err_msg=name)
