"""The area-weighted loss: next month's global surface temperature from this month's.

The data are 13 six-month forecasts of the Met Office's GloSea4, as iris-sample-data ships them
under the Open Government Licence.
"""

import tempfile
from pathlib import Path

import iris_sample_data
import numpy as np
import torch
from onnx_ext.export import export_training
from torch import nn

import onnx_ext
import onnx_ext.torch as ox

# One field of a PP file: a header, 145 x 192 kelvins from the south pole up, and a trailer.
FIELD = np.dtype([("header", "V268"), ("kelvin", ">f4", (1, 145, 192)), ("trailer", "V4")])

torch.manual_seed(0)
files = sorted(Path(iris_sample_data.path, "GloSea4").glob("*.pp"))
members = [torch.tensor(np.fromfile(file, FIELD)["kelvin"].astype(np.float32)) for file in files]
batches = [(months[:-1], months[1:]) for months in members]


class NextMonth(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.places = nn.Parameter(torch.zeros(1, 4, 145, 192))
        self.change = nn.Sequential(nn.Conv2d(5, 16, 3, padding=1), nn.GELU(), nn.Conv2d(16, 1, 1))

    def forward(self, kelvin: torch.Tensor) -> torch.Tensor:
        places = self.places.expand(kelvin.shape[0], -1, -1, -1)
        return kelvin + self.change(torch.cat([(kelvin - 280) / 20, places], 1))


model, criterion = NextMonth(), ox.AreaWeightedLoss(onnx_ext.cell_areas(np.linspace(-90, 90, 145)))
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
with tempfile.TemporaryDirectory() as folder:
    export_training(model, criterion, optimizer, batches[0], Path(folder, "train.onnx"))
    trainer = onnx_ext.TrainingSession(Path(folder, "train.onnx"))

history = trainer.fit(batches[:-1], epochs=10, validation=batches[-1:])
unchanged = criterion(*batches[-1]).sqrt()
print(f"Held-out error: {history.validation_losses[-1] ** 0.5:.2f} K; no change: {unchanged:.2f} K")
