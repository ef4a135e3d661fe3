"""Writing files so that a failure leaves the old ones whole."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def staged(path: PathLike) -> Iterator[Path]:
    """Yields where to write `path`. On success that file, and any beside it, move into place."""
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path.name}: there is no folder {path.parent}")
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".onnx-ext-") as folder:
        draft = Path(folder, path.name)
        yield draft
        # The named file goes last, so that it never points to data that has not arrived.
        files = sorted(draft.parent.iterdir(), key=lambda file: file == draft)
        for file in files:
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        for file in files:
            file.replace(path.with_name(file.name))
