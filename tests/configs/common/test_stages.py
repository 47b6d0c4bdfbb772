import cv2
import jax
import numpy as np
import pytest

import flowunc
from flowunc import InputError
from flowunc.data.formats import write_flow
from flowunc.models.raft import GMA, RAFTSmall
from flowunc.training.config import read_config

DATASETS = "chairs", "things", "sintel", "kitti", "hd1k", "tartanair", "spring"
STAGES = [(name, stage) for name in ("raft", "gma", "sea_raft") for stage in DATASETS[:4]]
STAGES += [("sea_raft", "tartanair"), ("sea_raft", "spring")]


@pytest.fixture(scope="module")
def data_root(tmp_path_factory, view):
    """One pair in Sintel's layout for each dataset. The n-th has a vertical flow of n px."""
    root = tmp_path_factory.mktemp("data")
    for n, name in enumerate(DATASETS, 1):
        (root / name / "clean/a").mkdir(parents=True)
        for index in 0, 1:
            cv2.imwrite(str(root / name / f"clean/a/frame_{index}.png"), view(0, n * index, 40, 48))
        write_flow(root / name / "flow/a/frame_0.flo", np.full((40, 48, 2), [0, n], np.float32))
    return root


def build_arguments(name, stage, data_root, *overrides):
    defaults = [f"data.{key}={data_root / key}" for key in read_config(name)[0].data]
    defaults += [f"stage={stage}", f"{stage}.crop=24,32", f"{stage}.batch=2"]
    defaults += ["imagenet="] * (name == "sea_raft")
    config, build = read_config(name, [*defaults, *overrides])
    return build(config) | {"config": config.to_dict()}


@pytest.mark.parametrize(("name", "stage"), STAGES)
def test_build_stage_gives_batches_and_continues_from_a_model(tmp_path, data_root, name, stage):
    earlier = build_arguments(name, "chairs", data_root)["model"].module
    flowunc.Model(earlier, {"params": {"w": np.ones(1)}}).save(tmp_path / "earlier")
    arguments = build_arguments(name, stage, data_root, f"start_from={tmp_path / 'earlier'}")
    assert arguments["model"].variables == {"params": {"w": 1}}
    assert arguments["model"].module.frozen_statistics == (name == "raft" and stage != "chairs")
    assert next(iter(arguments["data"]))["flow"].shape == (2, 24, 32, 2)


def test_build_stage_weights_the_sintel_mixture_by_repeats(data_root, tmp_path):
    flowunc.Model(RAFTSmall(), {}).save(tmp_path / "earlier")
    changes = [f"start_from={tmp_path / 'earlier'}", "sintel.batch=306", "sintel.repeats.things=0"]
    changes += [f"sintel.scales.{name}=0,0" for name in ("sintel", "kitti", "hd1k")]
    speeds = np.abs(
        next(iter(build_arguments("raft", "sintel", data_root, *changes)["data"]))["flow"]
    )
    unstretched = speeds.max((1, 2, 3))
    counts = {n: (unstretched == n).sum() for n in (2, 3, 4, 5)}
    assert counts[2] == 0
    assert 1.4 * counts[3] < counts[4] < 2.8 * counts[3]
    assert counts[5] <= 5


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("raft", ["model.small=True", "head=mixture"]),
        ("gma", []),
        ("sea_raft", ["model.blocks=1,1,1"]),
    ],
)
def test_build_stage_trains_each_network(data_root, name, changes):
    changes = [*changes, "model.iterations=2", "chairs.steps=12"]
    arguments = build_arguments(name, "chairs", data_root, *changes)
    batch, losses = next(iter(arguments["data"])), []

    def record_loss(output, batch):
        value, metrics = arguments["loss"](output, batch)
        jax.debug.callback(losses.append, value)
        return value, metrics

    model = flowunc.train(**arguments | {"data": [batch], "loss": record_loss}, progress=False)
    jax.effects_barrier()
    assert len(losses) == 12
    assert losses[-1] < 0.8 * losses[0]
    means = jax.tree.leaves(model.variables.get("batch_stats", {}))
    assert all(np.ptp(x) > 0 for x in means)
    assert bool(means) == (name != "raft")


def test_build_stage_names_invalid_overrides(data_root, tmp_path):
    flowunc.Model(GMA(), {}).save(tmp_path / "gma")
    for stage, change, message in [
        ("sintel", "data.hd1k=", "requires data.hd1k=DIRECTORY"),
        ("things", "start_from=", "requires start_from"),
        ("things", f"start_from={tmp_path / 'gma'}", "must be RAFT, got GMA"),
        ("chairs", "stage=spring", "one of chairs, .*got 'spring'"),
        ("chairs", "head=gauss", "`head` must be one of"),
    ]:
        with pytest.raises(InputError, match=message):
            build_arguments("raft", stage, data_root, change)
