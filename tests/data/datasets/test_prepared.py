import runpy
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from flowunc.cli.convert import run_prepare
from flowunc.data.datasets import open_dataset, prepared, write_prepared
from flowunc.errors import InputError

toy = SimpleNamespace(**runpy.run_path(str(Path(__file__).parent / "toy_flow.py")))


@pytest.fixture
def disable_network(monkeypatch):
    attempts = []

    def reject_connection(*arguments, **options):
        attempts.append(arguments)
        raise OSError("this test has no network")

    monkeypatch.setattr(socket, "getaddrinfo", reject_connection)
    monkeypatch.setattr(socket.socket, "connect", reject_connection)
    yield
    assert not attempts
    assert "tensorflow" not in sys.modules


@pytest.mark.usefixtures("disable_network")
@pytest.mark.parametrize("layout_name", toy.WRITERS)
def test_write_prepared_round_trips_every_flow_layout(tmp_path, monkeypatch, layout_name):
    expected = toy.WRITERS[layout_name](tmp_path / "[data] é")
    dataset = open_dataset(tmp_path / "[data] é")
    assert dataset.kind == layout_name
    assert len(dataset) == len(expected)
    assert toy.summarize_pairs(dataset) == expected
    assert [pair.has_occlusion for pair in dataset.examples] == ["occluded" in x for x in dataset]

    monkeypatch.setattr(prepared, "SHARD_SIZE", 2)
    run_prepare(tmp_path / "[data] é", tmp_path / "written")
    copy = open_dataset((tmp_path / "written").rename(tmp_path / "moved"))
    assert (copy.name, copy.kind) == (dataset.name, dataset.kind)
    for actual_item, expected_item in zip(copy, dataset, strict=True):
        assert actual_item.keys() == expected_item.keys()
        for key in actual_item:
            np.testing.assert_array_equal(actual_item[key], expected_item[key], strict=True)


@pytest.mark.usefixtures("disable_network")
def test_write_prepared_output_is_readable_by_tfds(tmp_path):
    import tensorflow_datasets as tfds

    toy.write_chairs(tmp_path / "data")
    run_prepare(tmp_path / "data", tmp_path / "out")
    # Without this file, TFDS would query its bucket.
    assert (tmp_path / "out/dataset_info.json").exists()
    splits = tfds.builder_from_directory(tmp_path / "out").as_data_source()
    assert toy.summarize_pairs(splits["train"]) == {b"00001": (1, 11, -1), b"00003": (3, 13, -3)}
    assert len(splits["validation"]) == 1


def test_write_prepared_is_atomic(tmp_path):
    source_directory, output_directory = tmp_path / "data", tmp_path / "out"
    toy.write_pairs(source_directory)
    run_prepare(source_directory, output_directory)
    with pytest.raises(InputError, match="--overwrite"):
        run_prepare(source_directory, output_directory)
    with pytest.raises(InputError, match="already exists"):
        write_prepared(open_dataset(source_directory), output_directory)
    toy.write_frame(source_directory / "image1/car 10.PNG", 1, dtype=np.uint16)
    for directory in (output_directory, tmp_path / "new"):
        with pytest.raises(InputError, match="car 10: has a uint16 frame"):
            run_prepare(source_directory, directory, overwrite=True)
    assert sorted(tmp_path.iterdir()) == [source_directory, output_directory]
    assert toy.summarize_pairs(open_dataset(output_directory)) == {
        "car 2": (4, 5, 6),
        "car 10": (1, 2, 3),
    }


def test_read_prepared_names_corrupt_file(tmp_path):
    toy.write_chairs(tmp_path / "data")
    run_prepare(tmp_path / "data", output_directory := tmp_path / "out")
    train, validation = sorted(output_directory.glob("*.array_record-*"))
    validation.write_bytes(train.read_bytes())
    with pytest.raises(InputError, match=f"{validation.name}: does not match"):
        open_dataset(output_directory)[1]
    train.write_bytes(train.read_bytes()[:200])
    with pytest.raises(InputError, match=f"{train.name}: truncated"):
        open_dataset(output_directory)[0]
    train.unlink()
    with pytest.raises(InputError, match=f"{train.name}: no such file"):
        open_dataset(output_directory)
    (output_directory / prepared.INDEX_FILENAME).write_text("{")
    with pytest.raises(InputError, match="prepare the dataset again"):
        open_dataset(output_directory)
