"""The ablations of Bae et al. (2021) and their three baselines, at a size that a CPU can train.

    python experiments/normals_study.py runs/normals-study --data NYUV2

The same command resumes. `--scale 4` trains four times as long, with a decoder twice as wide.
docs/paper-bae.md has the results.
"""

import dataclasses
import functools
import time
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import tyro
from common import Json, load_or_compute_json
from jax import Array
from normals_study_findings import write_findings
from normals_study_plots import load_sample_frame, plot_sampled_pixels, plot_uncertainty

import flowunc
from flowunc.configs.bae import ROWS, wrap_in_ensemble
from flowunc.configs.common.normals_data import restrict_labels_to_box
from flowunc.data.datasets import Item, open_dataset
from flowunc.data.frame_augmentation import FrameAugmentation, augment_frame
from flowunc.losses import l2_loss, normals_loss
from flowunc.models import BaeDecoder, BaeNet
from flowunc.storage.efficientnet import as_encoder, open_efficientnet
from flowunc.training.examples import Examples
from flowunc.training.optimizers import build_cosine_cycle_adamw

BATCH_SIZE, EPOCH_COUNT, LEARNING_RATE = 4, 5, 3e-3
FEATURE_KEYS = "e2", "e4", "e8", "e16", "e32"  # The encoder's feature maps, by stride.
# These rows add test-time augmentation to the network of another row.
BASE_ROWS = {"aug": "angular", "drop_aug": "drop"}


@dataclasses.dataclass(frozen=True)
class Study:
    """Trains and scores every row that the output directory lacks, and writes the findings.

    Attributes:
        output_directory: for the runs, the scores, findings.md and the plots.
        data: frames with normals or depth, in a training and a test split.
        scale: multiplies the five epochs, and its square root multiplies the decoder's widths.
        size: the (height, width) of the frames, in training and in scoring.
        encoder: a pretrained EfficientNet, on the hub or in a directory. It stays frozen.
        labelled: the (top, bottom, left, right) of the valid labels. The default is NYUv2's crop.
        seeds: the number of runs per row. A later command may increase it.
        betas: sampling betas besides the paper's 0.7. A later command may add more.
    """

    output_directory: tyro.conf.Positional[Path]
    data: Path
    scale: float = 1.0
    size: tuple[int, int] = (144, 192)
    encoder: str = "timm/efficientnet_b0.ra_in1k"
    labelled: tuple[int, int, int, int] = (46, 470, 42, 600)
    seeds: int = 2
    betas: tuple[float, ...] = (0.0,)

    @functools.cached_property
    def decoders(self) -> dict[str, BaeDecoder]:
        *widths, hidden = (8 * max(1, round(n * self.scale**0.5)) for n in (12, 8, 6, 4, 2, 4))
        rows = ROWS | {f"beta_{beta:g}": {"beta": beta} for beta in self.betas}
        return {
            row: BaeDecoder(tuple(widths), "batch", hidden=hidden, **fields)
            for row, fields in rows.items()
        }

    @functools.cached_property
    def pretrained_encoder(self) -> tuple[nn.Module, dict[str, Any]]:
        return open_efficientnet(self.encoder)

    @functools.cached_property
    def test_frames(self) -> list[Item]:
        return [self.downsample_frame(frame) for frame in open_dataset(self.data, split="test")]

    @functools.cached_property
    def training_arrays(self) -> dict[str, np.ndarray]:
        """The encoder's features and the labels of each frame and of its mirror image."""
        frames = open_dataset(self.data, split="train")
        encoder, variables = self.pretrained_encoder
        encode, variables, arrays = jax.jit(encoder.apply), jax.device_put(variables), {}
        views = (self.downsample_frame(frame, flip) for frame in frames for flip in (0, 1))
        for index, view in enumerate(views):
            features = encode(variables, view.pop("image")[None])
            view |= {name: np.asarray(x)[0] for name, x in zip(FEATURE_KEYS, features, strict=True)}
            for name, array in view.items():
                if name not in arrays:
                    dtype = bool if name == "valid" else np.float16
                    arrays[name] = np.empty((2 * len(frames), *array.shape), dtype)
                arrays[name][index] = array
        return arrays

    def downsample_frame(self, frame: Item, flip: int = 0) -> Item:
        # This scale is clamped to the smallest at which the frame covers the crop.
        augmentation = FrameAugmentation((-8, -8), flip, colour=0)
        frame = restrict_labels_to_box(frame, self.labelled)
        return augment_frame(frame, np.random.default_rng(0), crop=self.size, config=augmentation)


class OnFeatures(nn.Module):
    """A `BaeNet` without its encoder."""

    decoder: BaeDecoder

    def __call__(
        self, e2: Array, e4: Array, e8: Array, e16: Array, e32: Array, valid: Array, train: bool
    ) -> Any:
        features = [x.astype(np.float32) for x in (e2, e4, e8, e16, e32)]
        return self.decoder(features, valid.shape[1:], train, valid)


def train_decoder(study: Study, row: str, seed: int, run_directory: Path) -> Json:
    """`seed` sets only the initial weights and the data order, so seeds share a compiled step."""
    module, arrays = OnFeatures(study.decoders[row]), study.training_arrays
    start_time = time.process_time()
    step_count = round(EPOCH_COUNT * study.scale * len(arrays["e2"]) / 2 / BATCH_SIZE)
    inputs = (arrays[name][:1] for name in (*FEATURE_KEYS, "valid"))
    variables = jax.jit(functools.partial(module.init, train=False))(jax.random.key(seed), *inputs)
    flowunc.train(
        flowunc.Model(module, variables),
        Examples(arrays, BATCH_SIZE, seed),
        loss=l2_loss if row == "l2" else normals_loss,
        optimizer=build_cosine_cycle_adamw(LEARNING_RATE, max(step_count, 1)),
        steps=max(step_count, 1),
        run=run_directory,
        checkpoint_every=500,
    )
    return {"steps": step_count, "core_seconds": time.process_time() - start_time}


def load_or_train(study: Study, row: str, seed: int) -> flowunc.Model:
    """Returns the row's encoder and decoder as one model. Trains the decoder if necessary."""
    base_row = BASE_ROWS.get(row, row)
    run_directory = study.output_directory / "runs" / f"{base_row}-{seed}"
    record_path = study.output_directory / "training" / f"{run_directory.name}.json"
    load_or_compute_json(record_path, lambda: train_decoder(study, base_row, seed, run_directory))
    (encoder, encoder_variables), decoder = study.pretrained_encoder, study.decoders[base_row]
    decoder_variables = flowunc.load(run_directory, module=OnFeatures(decoder)).variables
    variables = {
        collection: tree | decoder_variables[collection]
        for collection, tree in as_encoder(encoder_variables).items()
    }
    network = BaeNet(encoder.clone(frozen_statistics=True), decoder)
    return flowunc.Model(wrap_in_ensemble(network, row), jax.device_put(variables))


def score_row(study: Study, row: str, seed: int) -> Json:
    report = flowunc.evaluate(load_or_train(study, row, seed), study.test_frames)
    return report.to_dict()["results"][0]


def main(study: Study) -> None:
    directory = study.output_directory
    config = {name: str(getattr(study, name)) for name in ("scale", "size", "encoder", "labelled")}
    config["data"] = str(study.data.resolve())
    plotted_frames = {"frames": study.test_frames[:: -(-len(study.test_frames) // 4)]}
    plotted_frames["photograph"] = [load_sample_frame(study.size)]
    stored_config = load_or_compute_json(directory / "study.json", lambda: config)
    if stored_config != config:
        raise SystemExit(
            f"the options must match {directory / 'study.json'}, which has {stored_config}, "
            f"got {config}"
        )
    if not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", str(directory / "compiled"))
    for seed in range(study.seeds):
        for row in study.decoders:
            path = directory / "scores" / row / f"{seed}.json"
            load_or_compute_json(path, functools.partial(score_row, study, row, seed))
    models = {row: load_or_train(study, row, 0) for row in study.decoders}
    for name, frames in plotted_frames.items():
        plot_sampled_pixels(models, frames).savefig(directory / f"sampled-{name}.png")
        plot_uncertainty(models, frames).savefig(directory / f"uncertainty-{name}.png")
    print(write_findings(directory, list(study.decoders), study.seeds))


if __name__ == "__main__":
    main(tyro.cli(Study, description=__doc__))
