"""Runs that resume with other inputs, end uncalibrated, or meet an unusual environment."""

import functools
import importlib
import logging
import os
import resource
import shutil
import threading
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax._src.clusters import ClusterEnv

import flowunc
from flowunc import InputError
from flowunc.cli.main import main
from flowunc.data.formats import write_flow
from flowunc.data.images import write_image
from flowunc.distributions import Laplace

CONFIG = str(Path(__file__).parents[1] / "training/toy_config.py")
BATCH = {"x": np.ones((2, 3), np.float32), "y": np.full((2, 3), 2, np.float32)}


class Scale(nn.Module):
    @nn.compact
    def __call__(self, x):
        return self.param("w", nn.zeros, (3,)) * x


def compute_error(output, batch, power=2):
    return ((output - batch["y"]) ** power).mean(0).sum() / 2


def train_scale(run, initial=1.0, data=(BATCH,), rate=0.25, decay=0, power=2, **options):
    """At the default rate, each step reduces the distance from w to 2 by a quarter."""
    model = flowunc.Model(Scale(), {"params": {"w": np.full(3, initial, np.float32)}})
    options = {"steps": 2, "loss": functools.partial(compute_error, power=power)} | options
    trained = flowunc.train(
        model,
        data,
        optimizer=optax.sgd(lambda count: rate * (1 - decay * count)),
        run=run,
        progress=False,
        **options,
    )
    return trained.variables["params"]["w"]


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in paths}


@pytest.fixture(scope="module")
def two_step_run(tmp_path_factory):
    train_scale(run := tmp_path_factory.mktemp("run"))
    return run


@pytest.fixture
def run(tmp_path, two_step_run):
    return shutil.copytree(two_step_run, tmp_path / "run")


def test_row_27_trains_a_parameter_whose_key_has_a_slash():
    class Normalized(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.WeightNorm(nn.Dense(3, use_bias=False, kernel_init=nn.ones))(x)

    model = flowunc.train(
        Normalized(), [BATCH], loss=compute_error, optimizer=optax.sgd(0.1), progress=False
    )
    # Each output is sqrt(3) * scale.
    scale = model.variables["params"]["WeightNorm_0"]["Dense_0/kernel/scale"]
    np.testing.assert_allclose(scale, 1 - 0.1 * (3**0.5 - 2) * 3**0.5, rtol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rate": 0.26, "steps": 3}, r"\(`optimizer` changed: its learning rate differs\)"),
        ({"power": 4}, r"\(`loss` computes another function\)"),
        (
            {"data": [BATCH | {"y": -BATCH["y"]}], "initial": 1.01},
            r"\(`data` changed: `y` of batch 0 has other values; the initial variables",
        ),
    ],
)
def test_row_33_names_what_changed_and_leaves_the_run_intact(run, changes, message):
    files = read_files(run)
    with pytest.raises(InputError, match=message):
        train_scale(run, **changes)
    assert read_files(run) == files


def test_row_33_continues_from_its_own_model_with_more_steps_and_a_longer_schedule(run):
    weights = train_scale(run, initial=2 - 0.75**2, decay=1 / 4, steps=4)
    np.testing.assert_allclose(weights, 2 - 0.75**2 * (1 - 0.125) * (1 - 0.0625))


def test_row_33_resumes_at_a_batch_with_other_keys_and_dtypes(run):
    other_batch = BATCH | {"a": np.arange(2), "y": np.float16(BATCH["y"])}
    weights = train_scale(run, data=iter([BATCH, BATCH, other_batch]), steps=3)
    np.testing.assert_allclose(weights, 2 - 0.75**3)


class Overconfident(nn.Module):
    """Predicts zero flow with a scale of 0.1 pixels."""

    @nn.compact
    def __call__(self, image1, image2):
        mean = self.param("shift", nn.zeros, (2,)) + 0 * image1[..., :2]
        return Laplace(mean, jnp.full_like(mean, np.log(0.1)))


def write_pairs(directory, seed):
    """Writes eight pairs whose flow is Laplace noise with a scale of 1 pixel."""
    random = np.random.default_rng(seed)
    for index in range(8):
        write_flow(directory / f"flow/{index}.flo", random.laplace(size=(32, 32, 2)))
        for name in "image1", "image2":
            write_image(directory / f"{name}/{index}.png", np.zeros((32, 32, 3), np.uint8))


@pytest.fixture(scope="module")
def fine_tuning(tmp_path_factory):
    """The directory of the pairs and of a finished run, and the function that runs the command."""
    write_pairs((directory := tmp_path_factory.mktemp("finetune")) / "pairs", seed=0)
    model = flowunc.Model(Overconfident(), {"params": {"shift": np.zeros(2, np.float32)}})

    for name in "flowunc.training.loop", "flowunc.configs.flow":  # They must get the real `load`.
        importlib.import_module(name)

    def run_command(run=directory / "run"):
        overrides = f"data={directory / 'pairs'}", "crop=8,8", "batch=1", "train.steps=2"
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr("flowunc.inference.model.load", lambda name: model)
            main(["train", "finetune", *overrides, "-o", str(run)])

    run_command()
    return directory, run_command


def test_row_36_fine_tuning_ends_calibrated(fine_tuning, random):
    model = flowunc.load(fine_tuning[0] / "run", module=Overconfident())
    image = np.zeros((32, 32, 3), np.uint8)
    radius = jax.jit(lambda prediction: prediction.radius(0.9)[0, 0])(model(image, image))
    errors = np.linalg.norm(random.laplace(size=(100_000, 2)), axis=-1)
    assert (errors <= float(radius)).mean() == pytest.approx(0.9, abs=0.025)


def test_row_36_run_that_held_out_nothing_is_not_calibrated(fine_tuning, tmp_path, capsys):
    directory, run_command = fine_tuning
    shutil.copytree(directory / "run", run := tmp_path / "run")
    for name in "held_out.json", "fingerprints.json":  # Version 0.3.0 wrote neither.
        (run / name).unlink()
    run_command(run)
    assert flowunc.load(run, module=Overconfident()).calibration_status == "uncalibrated"
    assert "uncalibrated, as this run held out no data" in capsys.readouterr().err


def test_row_33_names_replaced_pairs(fine_tuning):
    directory, run_command = fine_tuning
    write_pairs(directory / "pairs", seed=1)
    with pytest.raises(SystemExit, match=r"`data` changed: `flow` of example 0 .* other values"):
        run_command()


@pytest.mark.parametrize("path", ["s3://bucket/run", Path("s3://bucket/run"), "az://bucket/run"])
def test_row_45_refuses_the_run_directory_before_any_access(path, tmp_path, monkeypatch):
    def reject_access(scheme):
        raise AssertionError(f"{scheme}:// was accessed")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fsspec.get_filesystem_class", reject_access)
    with pytest.raises(InputError, match="must be local or in a gs:// bucket"):
        train_scale(path)
    with pytest.raises(SystemExit, match="must be local or in a gs:// bucket"):
        main(["train", CONFIG, "-o", str(path)])
    assert not list(tmp_path.iterdir())


def test_row_48_trains_inside_a_mesh_with_explicit_axes(tmp_path):
    with jax.set_mesh(mesh := jax.make_mesh((1,), ("batch",), devices=jax.devices()[:1])):
        batch = jax.device_put(BATCH, jax.P("batch"))
        weights = train_scale(tmp_path, data=[batch])
        assert jax.sharding.get_mesh() == mesh
    np.testing.assert_allclose(weights, 2 - 0.75**2)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("NTASKS=2 LOCALID=0", [0, 1, 2, 3]),
        ("NTASKS=4 LOCALID=1", [2, 3]),
        ("NTASKS=8 LOCALID=3", [3]),
        ("NTASKS=6 LOCALID=0", [0]),
        ("NTASKS=4 LOCALID=2 STEP_TASKS_PER_NODE=3,1", [2]),
        ("NTASKS=4 LOCALID=1 GPUS_PER_TASK=4", [0, 1, 2, 3]),
    ],
)
def test_row_48_slurm_tasks_use_every_gpu_of_a_node(variables, expected, tmp_path, monkeypatch):
    class ConnectionAttemptError(Exception):
        pass

    def detect_devices(local_device_ids=None):
        detect = ClusterEnv.auto_detect_unset_distributed_params
        raise ConnectionAttemptError(detect(None, None, None, local_device_ids, "slurm", 1)[3])

    variables += " JOB_ID=1 STEP_NODELIST=localhost PROCID=0 STEP_NUM_NODES=2"
    slurm_variables = dict(f"SLURM_{x}".split("=") for x in variables.split())
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": "4,5,6,7", **slurm_variables})
    monkeypatch.setattr(jax.distributed, "initialize", detect_devices)
    with pytest.raises(ConnectionAttemptError) as caught:
        main(["train", CONFIG, "--distributed", "-o", str(tmp_path)])
    assert caught.value.args[0] == expected


def test_row_50_full_disk_gives_one_line_and_the_run_resumes(run, caplog, monkeypatch):
    def save_on_full_disk(*arguments, save=ocp.CheckpointManager.save, **options):
        resource.setrlimit(resource.RLIMIT_FSIZE, (400, limits[1]))
        return save(*arguments, **options)

    limits, threads = resource.getrlimit(resource.RLIMIT_FSIZE), set(threading.enumerate())
    with monkeypatch.context() as patch, pytest.raises(OSError, match="file too large") as caught:  # noqa: PT012
        patch.setattr(ocp.CheckpointManager, "save", save_on_full_disk)
        try:
            train_scale(run, steps=3)
        finally:
            for thread in set(threading.enumerate()) - threads:
                threading.Thread.join(thread, 0.1)
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    hint = "free some space, and the same command resumes from step 2"
    assert str(caught.value) == f"{run}: file too large; {hint}"
    assert [x.getMessage() for x in caplog.records if x.levelno >= logging.WARNING] == []
    assert [path.name for path in run.glob("checkpoints/*")] == ["2"]
    np.testing.assert_allclose(train_scale(run, steps=3), 2 - 0.75**3)
