"""The plots of `normals_study.py`: which pixels are sampled, and each method's uncertainty."""

import functools
from typing import Any

import jax
import numpy as np
import skimage.data
from matplotlib.figure import Figure
from normals_study_findings import BASELINES, get_row_label

import flowunc
from flowunc.data.frame_augmentation import FrameAugmentation, augment_frame
from flowunc.ops.camera import normals_from_depth
from flowunc.report.colours import MAX_ANGLE_DEGREES, colourize_angle, normal_colours

type Frame = dict[str, Any]
type Models = dict[str, flowunc.Model]


def load_sample_frame(size: tuple[int, int]) -> Frame:
    """Returns scikit-image's motorcycle, labelled from its disparity and documented intrinsics."""
    image, _, disparity = skimage.data.stereo_motorcycle()
    intrinsics = 994.978, 994.978, 311.193, 254.877
    normals, valid = normals_from_depth(1 / (disparity + 31.086), intrinsics)
    frame = {"image": image, "normals": normals, "valid": valid}
    augmentation = FrameAugmentation((-8, -8), flip=0, colour=0)
    return augment_frame(frame, np.random.default_rng(0), crop=size, config=augmentation)


def plot_sampled_pixels(models: Models, frames: list[Frame]) -> Figure:
    """Shows in white the pixels that each network's last MLP would train on, if all were valid."""
    models_by_beta = {
        model.module.decoder.beta: model for row, model in models.items() if _uses_sampling(row)
    }
    panels = []
    for frame in frames:
        image = frame["image"]
        prediction, valid = models["full"](image), np.ones_like(frame["valid"])
        panels += [
            ("Image", image),
            (get_row_label("full"), normal_colours(prediction.mean)),
            (
                f"Expected error, 0 to {MAX_ANGLE_DEGREES}°",
                colourize_angle(prediction.expected_error),
            ),
        ]
        for beta, model in sorted(models_by_beta.items()):
            points = _sample_training_points(model.module, model.variables, image, valid)
            x, y = np.rint(points).astype(int).T
            mask = np.zeros_like(valid)
            mask[y, x] = True
            panels.append((f"Sampled, beta {beta:g}", mask))
    return _plot_panels(panels, 3)


def plot_uncertainty(models: Models, frames: list[Frame]) -> Figure:
    """Each map has a separate colour scale, since the baselines greatly underestimate the error."""
    panels = []
    for frame in frames:
        prediction, valid = models["full"](frame["image"]), frame["valid"][..., None]
        error = colourize_angle(prediction.distance(frame["normals"]))
        panels += [
            ("Image", frame["image"]),
            ("Label", np.where(valid, normal_colours(frame["normals"]), 128)),
            (get_row_label("full"), normal_colours(prediction.mean)),
            (f"Error, 0 to {MAX_ANGLE_DEGREES}°", np.where(valid, error, 128)),
        ]
        for row in (*BASELINES, "full"):
            degrees = np.asarray(models[row](frame["image"]).expected_error)
            max_degrees = np.quantile(degrees, 0.99)
            title = f"{get_row_label(row)}: 0 to {max_degrees:.0f}°"
            panels.append((title, colourize_angle(degrees * MAX_ANGLE_DEGREES / max_degrees)))
    return _plot_panels(panels, 4)


def _uses_sampling(row: str) -> bool:
    return row == "full" or row.startswith("beta_")


@functools.partial(jax.jit, static_argnums=0)
def _sample_training_points(
    module: Any, variables: Any, image: jax.Array, valid: jax.Array
) -> jax.Array:
    options = {"rngs": {"sampling": jax.random.key(0)}, "mutable": True}
    stages, _ = module.apply(variables, image[None], True, valid[None], **options)
    return stages[-1].points[0]


def _plot_panels(panels: list[tuple[str, np.ndarray]], column_count: int) -> Figure:
    row_count = -(-len(panels) // column_count)
    figure = Figure((2.4 * column_count, 2.1 * row_count), layout="constrained")
    for index, (title, image) in enumerate(panels, 1):
        axes = figure.add_subplot(row_count, column_count, index)
        axes.imshow(image, cmap="gray", vmin=0, vmax=1)
        axes.set_title(title, fontsize=9)
        axes.set_axis_off()
    return figure
