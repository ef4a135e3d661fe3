"""The smallest training run: Linear(10, 2), probability targets and SGD.

The data are the ten mean measurements of the Wisconsin diagnostic breast cancer set (Wolberg,
Street and Mangasarian), as scikit-learn ships them.
"""

import tempfile
from pathlib import Path

import torch
from onnx_ext.export import export_training
from sklearn.datasets import load_breast_cancer

import onnx_ext

torch.manual_seed(0)
features, labels = map(torch.tensor, load_breast_cancer(return_X_y=True))
x = ((features - features.mean(0)) / features.std(0))[:, :10].float()
probabilities = 0.05 + 0.9 * torch.eye(2)[labels]
batches = list(zip(x[:400].split(32), probabilities[:400].split(32), strict=True))

model = torch.nn.Linear(10, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "train.onnx")
    export_training(model, torch.nn.CrossEntropyLoss(), optimizer, batches[0], path)
    trainer = onnx_ext.TrainingSession(path)

trainer.fit(batches, epochs=30)
accuracy = (trainer.predict(x[400:]).argmax(1) == labels[400:].numpy()).mean()
print(f"Held-out accuracy: {accuracy:.1%}")
