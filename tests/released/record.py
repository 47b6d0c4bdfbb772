"""Writes `format_1.tar.gz`: what a release stored, and what it computed from that.

    PYTHONPATH=CHECKOUT_OF_79a1f24 python tests/released/record.py

test_compatibility.py runs the same functions on today's code, so they use documented names only.
"""

import json
import runpy
import shutil
import tarfile
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
from flax import traverse_util

import flowunc
from flowunc import adaptation, ensembles, losses, models
from flowunc.data.datasets import open_dataset, write_prepared
from flowunc.data.formats import write_flow
from flowunc.data.images import write_image
from flowunc.training.examples import Examples
from flowunc.training.optimizers import cosine_restarts

ARCHIVE = Path(__file__).with_name("format_1.tar.gz")
RECORDED_STEPS, RESUMED_STEPS = 5, 12
Toy = runpy.run_path(str(Path(__file__).parents[1] / "training/toy_config.py"))["Toy"]
RUN_MODULES = {
    "single": Toy(),
    "ensemble": ensembles.Ensemble(Toy(), 3, data_share=0.67),
    "sgdr": ensembles.Ensemble(Toy(), 3, cycle=4),
}
COMPACT_FLOW = models.CompactFlow(
    (8, 8, 8, 8), (8, 8, 8), iterations=(1, 1, 1), glances=1, critic_widths=(4, 4)
)
FLOW_MODULES = {
    "compact_flow": COMPACT_FLOW,
    "raft": models.RAFT(),
    "raft_small": models.RAFTSmall(),
    "gma": models.GMA(),
    "sea_raft": models.SEARAFT(),
    "flownet_c": models.FlowNetC(),
    "flownet_s": models.FlowNetS(),
    "flownet_h": models.FlowNetH(),
    "laplace_head": models.Headed(models.RAFTBackbone(models.RAFTSmall()), models.LaplaceHead()),
    "hypotheses_head": models.Headed(
        models.RAFTBackbone(models.RAFTSmall()), models.HypothesesHead()
    ),
    "merge_net": ensembles.Merged(models.FlowNetH(), models.MergeNet()),
    "light_merger": ensembles.Merged(models.FlowNetH(), models.LightMerger()),
    "refine_net": ensembles.Refined(models.FlowNetS(), models.RefineNet()),
    "mc_dropout": ensembles.Ensemble(ensembles.MCDropout(models.FlowNetS()), 2, tied=True),
    "mirrored": ensembles.Mirrored(models.FlowNetS()),
    "adaptive": adaptation.Adaptive(models.FlowNetS(), losses.UnsupervisedLoss()),
}


def generate_pairs(count, height, width):
    image1, image2 = np.random.default_rng(0).random((2, count, height, width, 3), np.float32)
    return {"image1": image1, "image2": image2, "flow": 4 * (image2 - image1)[..., :2]}


def train_run(name, run_directory, steps):
    return flowunc.train(
        RUN_MODULES[name],
        Examples(generate_pairs(30, 6, 6), 8),
        optimizer=optax.sgd(cosine_restarts(0.1, 4), momentum=0.9),
        run=run_directory,
        steps=steps,
        progress=False,
    )


def flatten_variables(variables):
    return traverse_util.flatten_dict(dict(variables), sep="/")


def get_variable_shapes(name):
    image = np.zeros((1, 64, 64, 3), np.float32)
    if name == "bae_net":
        variables = jax.eval_shape(models.BaeNet().init, jax.random.key(0), image)
    else:
        variables = jax.eval_shape(FLOW_MODULES[name].init, jax.random.key(0), image, image)
    return {key: list(leaf.shape) for key, leaf in flatten_variables(variables).items()}


def predict_maps(model):
    pair = generate_pairs(1, 40, 56)
    prediction = model(pair["image1"][0], pair["image2"][0])
    return {
        "mean": prediction.mean,
        "radius": prediction.radius(0.9),
        "expected_error": prediction.expected_error,
        "occlusion": prediction.occlusion,
    }


def _record_runs(directory):
    for name in RUN_MODULES:
        train_run(name, directory / name, RECORDED_STEPS)
        with tempfile.TemporaryDirectory() as temporary:
            copy = shutil.copytree(directory / name, Path(temporary) / name)
            variables = train_run(name, copy, RESUMED_STEPS).variables
        np.savez(directory / f"{name}_resumed.npz", **flatten_variables(variables))


def _record_model(directory):
    """Random values replace the initial ones, since a kernel of zeros would hide its inputs."""
    image, random = np.zeros((1, 64, 64, 3), np.float32), np.random.default_rng(0)
    variables = jax.tree.map(
        lambda leaf: random.normal(0, 0.05, leaf.shape).astype(np.float32),
        jax.eval_shape(COMPACT_FLOW.init, jax.random.key(0), image, image),
    )
    variables["calibration"] = {"coefficients": np.float32([0.3, 0.1, -0.2, 0.05])}
    flowunc.Model(COMPACT_FLOW, variables).save(directory / "compact_flow.safetensors")
    maps = predict_maps(flowunc.load(directory / "compact_flow.safetensors"))
    np.savez(directory / "compact_flow.npz", **maps)


def _record_dataset(directory):
    pairs = generate_pairs(2, 12, 16)
    with tempfile.TemporaryDirectory() as temporary:
        source = Path(temporary) / "pairs"
        source.mkdir()
        for index in range(2):
            write_flow(source / f"{index}_flow.flo", pairs["flow"][index])
            for key in "image1", "image2":
                write_image(source / f"{index}_{key}.png", np.uint8(255 * pairs[key][index]))
        write_prepared(open_dataset(source), directory / "prepared")


def main():
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        shapes = {name: get_variable_shapes(name) for name in (*FLOW_MODULES, "bae_net")}
        (directory / "variable_shapes.json").write_text(json.dumps(shapes))
        _record_dataset(directory)
        _record_runs(directory)
        _record_model(directory)
        with tarfile.open(ARCHIVE, "w:gz") as archive:
            for path in sorted(directory.iterdir()):
                archive.add(path, path.name)


if __name__ == "__main__":
    main()
