"""Unpack one pinned conda-forge package for its headers, and print the folder that holds them.

Usage: fetch_headers.py SPEC SHA256. The headers are the same on every platform, so the linux-64
build serves all of them.
"""

import asyncio
import sys
import tempfile
from pathlib import Path

import platformdirs
import rattler
from rattler.package_streaming import download_and_extract


async def unpack(spec: str, sha256: bytes, folder: Path) -> None:
    found = await rattler.Gateway().query(["conda-forge"], ["linux-64"], [spec], recursive=False)
    urls = [record.url for records in found for record in records if record.sha256 == sha256]
    if not urls:
        sys.exit(f"conda-forge has no build of {spec} with SHA-256 {sha256.hex()}")
    await download_and_extract(rattler.Client(), urls[0], folder, sha256)


def main(spec: str, sha256: str) -> None:
    cache = platformdirs.user_cache_path("onnx-ext", ensure_exists=True)
    headers = cache / sha256
    if not headers.exists():
        with tempfile.TemporaryDirectory(dir=cache) as staging:
            asyncio.run(unpack(spec, bytes.fromhex(sha256), Path(staging)))
            Path(staging, "include").rename(headers)
    print(headers.as_posix(), end="")


if __name__ == "__main__":
    main(*sys.argv[1:])
