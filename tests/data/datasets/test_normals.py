import pickle
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from flowunc import InputError
from flowunc.cli.main import main
from flowunc.data.datasets import open_dataset

toy = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "toy_normals.py")))


@pytest.mark.parametrize(
    ("layout_name", "pattern", "parts"),
    [
        ("nyuv2", "datasets/nyu/{split}/{part}/00000{index}.png", ("img", "norm")),
        ("nyuv2", "dsine_eval/nyuv2/{split}/00000{index}_{part}.png", ("img", "normal")),
        ("normals", "custom/{split}/{part}/{index}.png", ("rgb", "normals")),
    ],
)
def test_normal_map_layouts_have_splits(tmp_path, layout_name, pattern, parts):
    for index, split in enumerate(["test", "train", "train"]):
        for part, array in zip(
            parts, (toy.create_image(index), toy.create_normal_map()), strict=True
        ):
            toy.write_array(tmp_path / pattern.format(split=split, part=part, index=index), array)
    train, test = (open_dataset(tmp_path, split=split) for split in ("train", "test"))
    assert (train.kind, len(train), len(test)) == (layout_name, 2, 1)
    toy.assert_plane_item(train[1], 2, invalid_count=64)
    assert [item["subset"] for item in open_dataset(tmp_path)] == ["train", "train", "test"]


def test_scannet_layout_is_a_test_split(tmp_path):
    for scene in "scene0532_00", "scene0533_01":
        toy.write_array(tmp_path / f"scannet/{scene}/000000_img.png", toy.create_image())
        toy.write_array(tmp_path / f"scannet/{scene}/000000_normal.png", toy.create_normal_map())
    dataset = open_dataset(tmp_path, split="test")
    assert [item["name"] for item in dataset] == ["scene0532_00/000000", "scene0533_01/000000"]
    toy.assert_plane_item(dataset[0], invalid_count=64)
    with pytest.raises(InputError, match="has no split 'train'"):
        open_dataset(tmp_path, split="train")


@pytest.fixture
def framenet_directory(tmp_path):
    lists, mask = {}, np.full((48, 64), 255, np.uint8)
    mask[-2:] = 0
    for index, split in enumerate(["train", "test"]):
        parts = {
            "color": toy.create_image(index),
            "normal": toy.create_normal_map(),
            "orient-mask": mask,
        }
        for part, array in parts.items():
            toy.write_array(
                tmp_path / f"in/scannet-frames/scene000{index}_00/frame-000010-{part}.png", array
            )
        scenes = f"scene000{index}_00", "scene0009_00"  # The second was not extracted.
        lists[split] = [[f"/absolute/path/{s}/frame-000010-{x}.png" for s in scenes] for x in parts]
    (tmp_path / "in/train_test_split.pkl").write_bytes(pickle.dumps(lists, protocol=2))
    return tmp_path / "in"


def test_framenet_layout_round_trips_through_prepare(framenet_directory, tmp_path):
    import tensorflow_datasets as tfds

    main(["prepare", str(framenet_directory), "-o", str(tmp_path / "out")])
    [item], [copy] = (open_dataset(x, split="test") for x in (framenet_directory, tmp_path / "out"))
    toy.assert_plane_item(item, 1, invalid_count=3 * 64)
    np.testing.assert_equal(copy, item)
    assert open_dataset(tmp_path / "out").task == "normals"
    [record] = tfds.builder_from_directory(tmp_path / "out").as_data_source()["train"]
    toy.assert_plane_item(record, 0, invalid_count=3 * 64)


def test_framenet_split_list_executes_no_code(framenet_directory, tmp_path):
    class CodeOnLoad:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (framenet_directory / "train_test_split.pkl").write_bytes(pickle.dumps({"train": CodeOnLoad()}))
    with pytest.raises(InputError, match="never loaded"):
        open_dataset(framenet_directory)
    assert not (tmp_path / "ran").exists()


def test_scannet_layout_error_gives_download_urls(tmp_path):
    with pytest.raises(InputError, match=r"DSINE.*train_test_split.pkl.*FrameNet"):
        open_dataset(tmp_path / "ScanNet")


@pytest.mark.parametrize(
    "pattern", ["test/test/{0}/0.png", "{0}/{0}/0.png", "scene0532_00/scene0532_00/0_{0}.png"]
)
def test_normal_map_layouts_accept_doubled_directories(tmp_path, pattern):
    toy.write_array(tmp_path / pattern.format("img"), toy.create_image())
    toy.write_array(tmp_path / pattern.format("normal"), toy.create_normal_map())
    [item] = open_dataset(tmp_path)
    toy.assert_plane_item(item, invalid_count=64)
