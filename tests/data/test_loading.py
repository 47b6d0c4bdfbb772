import itertools
import socket
import subprocess
import sys

import cv2
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flowunc
from flowunc.data.augmentation import Augmentation
from flowunc.data.datasets import open_dataset, write_prepared
from flowunc.data.loading import Loader
from flowunc.distributions import Point
from flowunc.errors import InputError
from flowunc.training.config import read_config

IDENTITY = Augmentation(scale=(0, 0), stretch=0, flips=(0, 0), colour=0, erase=0)


def write_dataset(directory, numbers, *, occluded=False):
    """Pairs of several sizes and bit depths, whose flow equals their number except for one NaN."""
    directory.mkdir()
    rng = np.random.default_rng(0)
    for number in numbers:
        shape = 20 + number % 3, 24
        for frame in (1, 2):
            image = rng.integers(0, 256, (*shape, 3), np.uint8)
            image_uint16 = image * np.uint16(257)
            cv2.imwrite(
                str(directory / f"{number}_image{frame}.png"),
                image_uint16 if number >= 10 else image,
            )
        flow = np.full((*shape, 2), float(number))
        flow[10, 12] = np.nan
        np.save(directory / f"{number}_flow.npy", flow)
        if occluded:
            np.save(directory / f"{number}_occluded.npy", np.eye(*shape))
    return open_dataset(directory)


def take_batches(batches, count):
    return list(itertools.islice(batches, count))


def get_pair_numbers(batches):
    return [int(flow.max()) for batch in batches for flow in batch["flow"]]


@pytest.fixture
def datasets(tmp_path):
    return [
        write_dataset(tmp_path / "a", range(1, 7), occluded=True),
        write_dataset(tmp_path / "b", (10, 11)),
    ]


@pytest.mark.quick
def test_loader_reshuffles_all_pairs_each_epoch(datasets):
    loader = Loader(datasets[0], batch=4, crop=(16, 16), augmentation=IDENTITY)
    epochs = np.reshape(get_pair_numbers(take_batches(loader, 6)), (4, 6))
    assert (np.sort(epochs) == np.arange(1, 7)).all()
    assert len(np.unique(epochs, axis=0)) > 2


@pytest.mark.parametrize(
    ("weights", "expected_fraction"), [(None, 0.25), ((1, 3), 0.75), ((0.5, 0.5), 0.5)]
)
def test_loader_mixes_datasets_by_weight(datasets, weights, expected_fraction):
    loader = Loader(datasets, batch=8, crop=(16, 16), weights=weights, augmentation=IDENTITY)
    assert np.mean(np.array(get_pair_numbers(take_batches(loader, 5))) >= 10) == pytest.approx(
        expected_fraction, abs=0.03
    )


def test_loader_includes_occlusion_only_if_every_pair_has_it(datasets):
    keys = {"image1", "image2", "flow", "valid"}
    assert next(iter(Loader(datasets[0], batch=2, crop=(16, 16)))).keys() == keys | {"occluded"}
    assert next(iter(Loader(datasets, batch=2, crop=(16, 16)))).keys() == keys


def test_loader_batch_depends_only_on_seed_and_step(datasets, tmp_path):
    write_prepared(datasets[0], tmp_path / "copy")
    copies = [open_dataset(tmp_path / "copy"), datasets[1]]
    reference = take_batches(Loader(datasets, batch=3, crop=(16, 16), threads=1), 7)
    np.testing.assert_equal(
        take_batches(Loader(copies, batch=3, crop=(16, 16)).iterate_from(5), 2), reference[5:]
    )
    other_seed = take_batches(Loader(datasets, batch=3, crop=(16, 16), seed=1), 7)
    late_step = take_batches(Loader(datasets, batch=3, crop=(16, 16)).iterate_from(10**9), 1)
    images = np.concatenate([batch["image1"] for batch in reference + other_seed + late_step])
    assert len(np.unique(images, axis=0)) == 45


HOST_SCRIPT = """
import sys, jax, numpy as np
address, host, directory = sys.argv[1:]
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_cpu_collectives_implementation", None)
jax.distributed.initialize(
    address, 2, int(host), cluster_detection_method="deactivate", coordinator_bind_address=address
)
from flowunc.data.datasets import open_dataset
from flowunc.data.loading import Loader
batches = Loader(open_dataset(f"{directory}/a"), batch=4, crop=(16, 16)).iterate_from(3)
images = [next(batches)["image1"] for _ in range(2)]
assert images[0].shape == (4, 16, 16, 3)
shards = [np.concatenate([shard.data for shard in image.addressable_shards]) for image in images]
np.save(f"{directory}/{host}.npy", shards)
"""


def test_loader_shards_of_two_hosts_equal_single_host_batches(datasets, tmp_path, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    hosts = [
        subprocess.Popen([sys.executable, "-c", HOST_SCRIPT, address, number, tmp_path])
        for number in "01"
    ]
    try:
        assert [host.wait(120) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    joined = np.concatenate([np.load(tmp_path / f"{number}.npy") for number in "01"], axis=1)
    single_host = take_batches(Loader(datasets[0], batch=4, crop=(16, 16)).iterate_from(3), 2)
    np.testing.assert_array_equal(joined, [batch["image1"] for batch in single_host])


def test_loader_names_corrupt_file(datasets, tmp_path):
    (tmp_path / "b/11_image2.png").write_bytes(b"not an image")
    with pytest.raises(InputError, match=r"11_image2\.png: truncated, or not an image"):
        take_batches(Loader(datasets, batch=8, crop=(16, 16)), 2)


@pytest.mark.parametrize(
    "options", [{"weights": [1]}, {"weights": [1, 0]}, {"crop": (16,)}, {"batch": 0}, {"seed": -1}]
)
def test_loader_rejects_invalid_options(datasets, options):
    with pytest.raises(InputError, match=next(iter(options))):
        Loader(datasets, **{"batch": 2, "crop": (16, 16), **options})


def test_loader_rejects_batch_indivisible_by_host_count(datasets):
    with pytest.raises(InputError, match="batch of 4"):
        next(
            Loader(datasets, batch=4, crop=(16, 16)).iterate_host_shard(
                0, host_index=0, host_count=3
            )
        )


class ToyModel(nn.Module):
    @nn.compact
    def __call__(self, image1, image2):
        return Point(nn.Dense(2)(jnp.concatenate([image1, image2], -1)))


def test_finetune_config_ignores_nan_labels_and_resumes_exactly(datasets, tmp_path, monkeypatch):
    image = jnp.zeros((1, 16, 16, 3))
    initial_model = flowunc.Model(ToyModel(), ToyModel().init(jax.random.key(0), image, image))
    monkeypatch.setattr("flowunc.inference.model.load", lambda name: initial_model)
    overrides = [f"data={tmp_path / 'a'},{tmp_path / 'b'}", "weights=1,1", "crop=16,16"]
    overrides += ["learning_rate=0.1", "warmup_steps=1", "decay_steps=2", "augmentation.flips=0,0"]
    config, build = read_config("finetune", [*overrides, "train.steps=8"])

    def train_model(run, **changes):
        return flowunc.train(**build(config) | changes, run=run, progress=False).variables

    reference = train_model(None)
    train_model(tmp_path / "run", steps=3)
    np.testing.assert_equal(
        jax.device_get(train_model(tmp_path / "run")), jax.device_get(reference)
    )
    assert (reference["params"]["Dense_0"]["bias"] > 0.3).all()  # All target flow is positive.


def test_finetune_config_requires_data():
    config, build = read_config("finetune")
    with pytest.raises(InputError, match="data=DIRECTORY"):
        build(config)
