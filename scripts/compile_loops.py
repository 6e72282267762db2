"""Compiles the loops for photos, so that processes which start together need not each do it."""

import os
import tempfile
from pathlib import Path

from PIL import Image

import input_pipeline as ip
from input_pipeline.execution.fused.precompiling import precompile


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["INPUT_PIPELINE_CACHE"] = folder
        Image.effect_noise((256, 256), 50).save(photo := Path(folder, "noise.jpg"))
        precompile(ip.from_files([photo]))


if __name__ == "__main__":
    main()
