"""Run directories: from earlier versions, corrupt, terminated, and in a mock bucket."""

import functools
import os
import runpy
import shutil
import signal
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace

import filelock
import fsspec
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from ml_collections import ConfigDict

import flowunc
from flowunc import InputError
from flowunc.cli.main import main
from flowunc.data.datasets import open_dataset
from flowunc.data.formats import write_flow
from flowunc.data.images import write_image
from flowunc.ensembles import Ensemble
from flowunc.filesystem import as_path
from flowunc.models import CompactFlow
from flowunc.storage.module_spec import serialize_module
from flowunc.training.run_directory import open_run, override_model_from_run
from flowunc.training.snapshots import snapshots

helpers = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("helpers.py"))))
CONFIG = helpers.CONFIG
Toy = helpers.Toy
toy_batch = helpers.toy_batch
assert_same_variables = helpers.assert_same_variables
train = functools.partial(flowunc.train, data=toy_batch, checkpoint_every=2, progress=False)
load = functools.partial(flowunc.load, module=Toy())


def test_run_of_version_0_1_resumes_to_its_recorded_weights(tmp_path, capsys):
    """The archive holds toy_config.py's run after three steps, and its model after six."""
    with tarfile.open(Path(__file__).with_name("run_of_0.1.0.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    main(["train", CONFIG, "train.steps=6", "-o", str(tmp_path / "stopped")])
    assert "Resuming at step 3" in capsys.readouterr().err
    assert_same_variables(
        load(tmp_path / "stopped"), load(tmp_path / "six_steps.safetensors"), 1e-4
    )


def test_metadata_of_version_0_1_matches_a_module_that_is_now_built_in(tmp_path):
    def build_metadata(**backbone):
        module = {"kind": "custom", "name": "Mine", "fields": {"backbone": backbone}}
        return {"module": module, "config": {}}

    with open_run(tmp_path, build_metadata(kind="custom", name="CompactBackbone")) as run:
        run.save_checkpoint(1, {"weight": np.zeros(1)})
    with (
        pytest.raises(InputError, match="another run"),
        open_run(tmp_path, build_metadata(kind="raft")),
    ):
        pass
    with open_run(tmp_path, build_metadata(kind="compact_backbone")) as run:
        assert run.checkpoint_step == 1


def test_metadata_requires_the_default_of_an_added_field(tmp_path):
    def build_metadata(module):
        return {"module": serialize_module(module), "config": {}}

    recorded = build_metadata(CompactFlow())
    del recorded["module"]["fields"]["zero_flow"]
    with open_run(tmp_path, recorded) as run:
        run.save_checkpoint(1, {"weight": np.zeros(1)})
    with (
        pytest.raises(InputError, match="zero_flow was False, not True"),
        open_run(tmp_path, build_metadata(CompactFlow(zero_flow=True))),
    ):
        pass
    with open_run(tmp_path, build_metadata(CompactFlow())) as run:
        assert run.checkpoint_step == 1


def test_override_model_from_run_keeps_the_shipped_network_of_the_run(tmp_path):
    original, config = CompactFlow(iterations=(4, 3, 2)), ConfigDict({"start_from": "flow"})
    arguments = {"model": CompactFlow(glances=4), "steps": 9}
    with open_run(
        tmp_path, {"module": serialize_module(original), "config": config.to_dict()}
    ) as run:
        assert override_model_from_run(arguments, config, tmp_path) == arguments
        run.save_model(flowunc.Model(original, {"params": {"weight": np.zeros(1)}}))
    assert override_model_from_run(arguments, config, tmp_path)["model"].module == original
    assert (
        override_model_from_run(arguments, ConfigDict({"start_from": "flow-fast"}), tmp_path)
        == arguments
    )


def test_open_run_rejects_another_run_a_locked_directory_and_other_files(tmp_path):
    arguments = ["train", CONFIG, "train.steps=2"]
    main([*arguments, "-o", str(tmp_path)])
    with pytest.raises(SystemExit, match=r"config.rate was 0.01, not 0.5"):
        main([*arguments, "rate=0.5", "-o", str(tmp_path)])
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(SystemExit, match="another run"):
        main([*arguments, "-o", str(tmp_path)])
    with pytest.raises(SystemExit, match="not a run directory"):
        main([*arguments, "-o", str(tmp_path / "logs")])


def test_restore_checkpoint_rejects_another_optimizer(tmp_path):
    train(Toy(), steps=1, run=tmp_path)
    with pytest.raises(InputError, match="`optimizer`"):
        train(Toy(), steps=2, run=tmp_path, optimizer=optax.sgd(0.1, momentum=0.9))


@pytest.fixture(scope="module")
def four_step_run(tmp_path_factory):
    train(Toy(), steps=4, run=(run := tmp_path_factory.mktemp("run")))
    return run


@pytest.mark.parametrize("pattern", ["default/**/d/*", "default/manifest.ocdbt", "**/*"])
def test_restore_checkpoint_names_an_incomplete_checkpoint_and_the_previous_one(
    tmp_path, four_step_run, pattern
):
    shutil.copytree(four_step_run, tmp_path, dirs_exist_ok=True)
    for path in filter(Path.is_file, tmp_path.glob(f"checkpoints/4/{pattern}")):
        os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(InputError, match=r"checkpoint 4 is incomplete.*resume from step 2"):
        train(Toy(), steps=6, run=tmp_path)
    assert_same_variables(load(tmp_path), load(four_step_run))
    shutil.rmtree(tmp_path / "checkpoints/4")
    assert_same_variables(train(Toy(), steps=4, run=tmp_path), load(four_step_run))


def test_open_run_names_corrupt_metadata_and_the_recovery(tmp_path, four_step_run):
    shutil.copytree(four_step_run, tmp_path, dirs_exist_ok=True)
    os.truncate(tmp_path / "run.json", 50)
    with pytest.raises(InputError, match=r"run.json: is missing or corrupt.*start from"):
        train(Toy(), steps=6, run=tmp_path)


@pytest.mark.parametrize("source", [list, iter])
def test_finished_run_rewrites_a_stale_model(tmp_path, source):
    batches = [toy_batch(jax.random.key(index)) for index in range(2)]
    expected = train(Toy(), data=source(batches), run=tmp_path)
    stale_variables = jax.tree.map(np.zeros_like, expected.variables)
    flowunc.Model(Toy(), stale_variables).save(tmp_path / "model.safetensors")
    assert_same_variables(train(Toy(), data=source(batches), run=tmp_path), expected)
    assert_same_variables(load(tmp_path), expected)


@pytest.mark.quick
def test_open_run_deletes_partial_files_but_not_partial_directories(tmp_path):
    (tmp_path / ".partial-preview").mkdir()
    (tmp_path / ".partial-0123abcd.safetensors").touch()
    with open_run(tmp_path, {"module": {}, "config": {}}):
        assert [path.name for path in tmp_path.glob(".partial*")] == [".partial-preview"]


@pytest.mark.parametrize(
    ("number", "error", "message"),
    [(signal.SIGTERM, SystemExit, "143"), (signal.SIGINT, KeyboardInterrupt, None)],
)
def test_signal_saves_the_current_step_and_exits(
    tmp_path, four_step_run, request, number, error, message
):
    # A background process inherits an ignored SIGINT.
    inherited_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited_handler))
    previous_handler = signal.getsignal(number)

    def send_signal(model):
        signal.raise_signal(number)
        return {}

    with pytest.raises(error, match=message):
        train(Toy(), steps=4, run=tmp_path, evaluate=send_signal, evaluate_every=3)
    assert (tmp_path / "checkpoints/3").is_dir()
    assert signal.getsignal(number) == previous_handler
    assert_same_variables(train(Toy(), steps=4, run=tmp_path), load(four_step_run))


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    """gs://bucket is in memory. Orbax has its own client, so its directories go to `tmp_path`."""
    from etils.epath import backend

    class MockFileSystem(MemoryFileSystem):
        protocol, root_marker, cachable = "gs", "", False
        store, pseudo_dirs = {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return str(path).removeprefix("gs://").strip("/")

    def create_manager(directory, manager_class=ocp.CheckpointManager, **options):
        assert str(directory) == "gs://bucket/run/checkpoints"
        (directory / "1/marker").write_bytes(b"")
        return manager_class(tmp_path / "orbax", **options)

    monkeypatch.setenv("EPATH_USE_TF", "0")
    monkeypatch.setattr(fsspec, "get_filesystem_class", lambda scheme: MockFileSystem)
    monkeypatch.setattr(backend.fsspec_backend, "_get_filesystem", lambda scheme: MockFileSystem())
    monkeypatch.setattr(ocp, "CheckpointManager", create_manager)
    (working_directory := tmp_path / "here").mkdir()
    monkeypatch.chdir(working_directory)
    yield MockFileSystem()
    assert not list(working_directory.iterdir())  # Such as a directory named "gs:".


def test_bucket_run_resumes_and_loads(bucket, four_step_run):
    run, module = "gs://bucket/run", Ensemble(Toy(), 2, cycle=2)
    with pytest.warns(UserWarning, match="1 of 2 members"):
        train(module, steps=3, run=run)
    model = train(module, steps=4, run=run, log_every=1)
    assert_same_variables(flowunc.load(run, module=module), model)
    assert_same_variables(snapshots(run, module=Toy())[1], load(four_step_run))
    assert b"train/loss" in b"".join(bucket.cat("bucket/run/logs/*").values())
    with pytest.raises(InputError, match="seed was 0"):
        train(module, steps=5, run=run, seed=1)
    model.save("gs://bucket/copy")
    assert_same_variables(flowunc.load("gs://bucket/copy", module=module), model)
    with pytest.raises(InputError, match=r"^gs://bucket/copy: it holds the custom module"):
        flowunc.load("gs://bucket/copy")


def test_bucket_run_stops_when_another_takes_over(bucket):
    metadata, state = {"module": {}, "config": {}}, {"weight": np.zeros(1)}
    with open_run("gs://bucket/run", metadata) as first:
        first.save_checkpoint(1, state)
        with open_run("gs://bucket/run", metadata) as second:
            with pytest.raises(InputError, match="another run has taken over"):
                first.save_checkpoint(2, state)
            second.save_checkpoint(2, state)
    assert (first.checkpoint_step, second.checkpoint_step) == (1, 2)


@pytest.mark.parametrize(
    ("layout", "names"),
    [
        ("pairs", ["image1/a.png", "image2/a.png", "flow/a.flo"]),
        ("chairs", ["00001_img1.ppm", "00001_img2.ppm", "00001_flow.flo"]),
        ("kitti2015", ["image_2/000000_10.png", "image_2/000000_11.png", "flow_occ/000000_10.png"]),
    ],
)
def test_bucket_datasets_are_found_and_read(bucket, random, layout, names):
    image, flow = random.integers(0, 256, (4, 6, 3), np.uint8), np.full((4, 6, 2), 1.5)
    for name, write, value in zip(
        names, [write_image] * 2 + [write_flow], [image, image, flow], strict=True
    ):
        write(f"gs://bucket/data/{name}", value)
    dataset = open_dataset("gs://bucket")
    assert (dataset.kind, len(dataset)) == (layout, 1)
    np.testing.assert_array_equal(dataset[0]["image2"], image)
    np.testing.assert_array_equal(dataset[0]["flow"], flow)


def test_bucket_path_names_the_missing_client_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(InputError, match="pip install gcsfs"):
        as_path("gs://bucket/run")
