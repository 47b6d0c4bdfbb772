"""Every command in docs/paper-ilg.md runs, for two steps at a tiny size."""

import contextlib
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import flowunc
from flowunc.data.formats import write_flow
from flowunc.data.images import write_image
from flowunc.distributions import Point
from flowunc.training.config import read_config

PAGE = (Path(__file__).parents[2] / "docs/paper-ilg.md").read_text("utf-8").replace("\\\n", "")
RUNS = {
    run: overrides.split() for overrides, run in re.findall(r"train ilg (.*) -o runs/(\w+)", PAGE)
}
for name in "dropout", "sgdr", "bootstrapped", "h", "merged":  # The "Emp" columns too.
    overrides = [override.replace("runs/h", "runs/h_emp") for override in RUNS[name]]
    RUNS[f"{name}_emp"] = [*overrides, "predictive=False"]

# With identical stage options, runs of the same network share their compiled step.
TINY = ["width=0.02", "members=2", "batch=2", "sgdr.cycle=2", "sgdr.pre_cycles=0"]
for stage in "chairs", "things", "kitti":
    options = "steps=2", "crop=64,64", "learning_rate=2e-4", "halvings=()", "coverage=0.01"
    TINY += [f"{stage}.{option}" for option in options]


@pytest.fixture(scope="module")
def get_trained_model(tmp_path_factory, view):
    directory = tmp_path_factory.mktemp("ilg")
    dense = "{0:05}_img1.ppm", "{0:05}_img2.ppm", "{0:05}_flow.flo"
    layouts = {"FlyingChairs/data": dense}
    layouts["FlyingThings3D/train"] = (
        *("image_clean/left/{0:06}0.png", "image_clean/left/{0:06}1.png"),
        "flow/left/into_future/{0:06}0.flo",
    )
    for year, frames in (2012, "colored_0"), (2015, "image_2"):
        names = frames + "/{0:06}_10.png", frames + "/{0:06}_11.png", "flow_occ/{0:06}_10.png"
        layouts[f"KITTI-{year}/training"] = names
    for root, names in layouts.items():
        for n in 1, 2, 3:
            first, second, flow = (directory / root / name.format(n) for name in names)
            write_image(first, view())
            write_image(second, view(n))
            valid = np.indices((100, 120)).sum(0) % (5 if "KITTI" in root else 1) == 0
            write_flow(flow, np.full((100, 120, 2), [n, 0], np.float32), valid)
    (directory / "FlyingChairs/FlyingChairs_train_val.txt").write_text("1\n1\n1\n")

    def get_model(run):
        path = directory / "runs" / run
        if not path.exists():
            for earlier in re.findall(r"=runs/(\w+)", " ".join(RUNS[run])):
                get_model(earlier)
            config, build = read_config("ilg", RUNS[run] + TINY)
            with contextlib.chdir(directory):
                flowunc.train(**build(config), progress=False).save(path)
        return flowunc.load(path)

    get_model.directory = directory
    return get_model


@pytest.mark.parametrize("run", RUNS)
def test_ilg_row_trains_and_predicts(get_trained_model, run):
    model, frame = get_trained_model(run), np.zeros((40, 70, 3), np.float32)
    unassessed = flowunc.Model(model.module, model.variables)  # Without `assess` around a point.
    prediction = jax.eval_shape(unassessed.apply, model.variables, frame, frame)
    is_single = run in ("original", "original_long", "c_emp", "c")
    component = prediction if is_single else prediction.members
    assert component.mean.shape == ((40, 70, 2) if is_single else (40, 70, 2, 2))
    assert isinstance(component, Point) == ("predictive=False" in RUNS[run])


def test_ilg_run_changes_only_its_last_network(get_trained_model):
    def are_equal(a, b):
        return all(jax.tree.leaves(jax.tree.map(np.array_equal, a, b)))

    for collection in "params", "batch_stats":
        h, m, ss, h_kitti, m_kitti = (
            get_trained_model(run).variables[collection]
            for run in ("h_things", "m", "ss", "h_kitti", "m_kitti")
        )
        assert are_equal(ss["source"]["source"], m)
        assert are_equal(m["source"], h)
        assert are_equal(m_kitti["source"], h_kitti)
        assert not are_equal(h_kitti, h)
        assert not are_equal(m_kitti["merger"], m["merger"])


def test_ilg_step_counts_match_the_paper(get_trained_model):
    expected = {"c": 600_000, "original_long": 1_200_000, "sgdr": 1_200_000, "h_things": 250_000}
    get_trained_model("h")
    for run, steps in expected.items():
        config, build = read_config("ilg", RUNS[run])
        with contextlib.chdir(get_trained_model.directory):
            assert build(config)["steps"] == steps


def test_ilg_kitti_stage_excludes_validation_pairs(get_trained_model):
    config, build = read_config("ilg", ["network=flownet_c", "stage=kitti", "data=KITTI-2015"])
    counts = []
    with contextlib.chdir(get_trained_model.directory):
        build(config)["data"].select_subset(lambda count: counts.append(count) or [0], 0)
    assert counts == [2]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["network=flownet_c"], "data=DIRECTORY"),
        (["stage=sintel"], "`stage` must be one of"),
        (["network=merger", "data=FlyingChairs"], "start_from=RUN"),
        (["network=sgdr", "start_from=runs/c", "data=FlyingChairs"], "alone"),
        (["network=merger", "start_from=runs/c", "data=FlyingChairs"], "nothing to merge"),
        (["start_from=runs/c", "source=runs/c", "data=FlyingChairs"], "no source to replace"),
    ],
)
def test_ilg_names_invalid_overrides(get_trained_model, overrides, message):
    get_trained_model("c")
    config, build = read_config("ilg", overrides)
    with (
        contextlib.chdir(get_trained_model.directory),
        pytest.raises(flowunc.InputError, match=message),
    ):
        build(config)
