"""Multilabel training: which of 14 functions each of 2,417 yeast genes has.

The data are Elisseeff and Weston's (2002), as the river package ships them.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from onnx_ext.export import export_training
from river.datasets import Yeast
from torch import nn

import onnx_ext

torch.manual_seed(0)
table = np.loadtxt(Yeast().path, np.float32, delimiter=",", skiprows=1)
x, multi_hot = 10 * table[:, :103], table[:, 103:]
lists = onnx_ext.label_lists(multi_hot)
batches = [(x[i : i + 50], lists[i : i + 50]) for i in range(0, 1500, 50)]

model = nn.Sequential(nn.Linear(103, 256), nn.ReLU(), nn.Dropout(0.5), nn.Linear(256, 14))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
with tempfile.TemporaryDirectory() as folder:
    path, example = Path(folder, "train.onnx"), [torch.from_numpy(array) for array in batches[0]]
    export_training(model, nn.MultiLabelMarginLoss(), optimizer, example, path)
    trainer = onnx_ext.TrainingSession(path)

trainer.fit(batches, epochs=20, validation=[(x[1500:], lists[1500:])])
scores, has = trainer.predict(x[1500:]), multi_hot[1500:] == 1
pairs = has[:, :, None] & ~has[:, None, :]
ordered = (scores[:, :, None] > scores[:, None, :])[pairs].mean()
print(f"Held-out pairs of a present and an absent function in the right order: {ordered:.1%}")
