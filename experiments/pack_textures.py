"""Resize a directory of photographs into the textures that the shipped flow model trains on.

    python experiments/pack_textures.py NYUV2/train/rgb textures

The last tenth goes to textures/held_out, for calibration, and the rest to textures/train.
"""

from pathlib import Path

import cv2
import tyro

from flowunc.data.images import list_images, read_image
from flowunc.filesystem import write_bytes


def main(
    input_directory: Path, output_directory: Path, /, size: int = 384, margin: int = 10
) -> None:
    """`margin` pixels are cropped from every side: NYUv2's frames have a white border."""
    paths = list_images(input_directory)
    for index, path in enumerate(paths):
        image = read_image(path)[margin:-margin, margin:-margin, ::-1]
        texture = cv2.resize(image, (size, size), interpolation=cv2.INTER_AREA)
        options = [cv2.IMWRITE_JPEG_QUALITY, 68, cv2.IMWRITE_JPEG_OPTIMIZE, 1]
        split = "train" if index < 0.9 * len(paths) else "held_out"
        encoded = cv2.imencode(".jpg", texture, options)[1].tobytes()
        write_bytes(output_directory / split / f"{path.stem}.jpg", encoded)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
