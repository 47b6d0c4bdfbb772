"""Seeded mutations of each input format. A reader must succeed or raise `InputError`.

FUZZ_ROUNDS sets the number of mutated copies of each input.
"""

import contextlib
import functools
import io
import json
import os
import pickle
import random
import re
import runpy
import struct
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import flowunc
from flowunc import InputError
from flowunc.cli.output_directory import MANIFEST_FILENAME, list_replaceable_entries, write_manifest
from flowunc.data.datasets import open_dataset, write_prepared
from flowunc.data.datasets.normals import FRAMENET_SPLIT_LIST
from flowunc.data.datasets.prepared import INDEX_FILENAME
from flowunc.data.depth import read_depth, read_intrinsics
from flowunc.data.formats import read_flow, write_flow
from flowunc.data.images import read_image
from flowunc.data.normal_maps import read_normals, write_normals
from flowunc.ensembles import Ensemble
from flowunc.models import CompactFlow
from flowunc.storage import module_spec
from flowunc.storage.resolver import open_model
from flowunc.training.config import apply_override, read_config
from flowunc.training.run_directory import check_metadata_matches, encode_metadata, read_metadata

ROUND_COUNT = int(os.environ.get("FUZZ_ROUNDS", 200))
toys = runpy.run_path(str(Path(__file__).with_name("toys.py")))
FIELD = np.arange(3 * 5 * 3, dtype=np.float32).reshape(3, 5, 3) + 1
MODULE = Ensemble(CompactFlow(), 2)
FUZZ_TOKENS = [
    *(b"-1", b"0", b"1e999", b"9" * 400, b"nan", b"null", b"None", b"[]", b"{}", b'""', b"\xff"),
    *(b"\0", b"\n", b".", b"[0]", b"[" * 5000, b"-" * 5000, b"\xff\xff\xff\x7f", b"\0\0\0\x80"),
]
FUZZ_VALUES = [
    None,
    True,
    -1,
    0.5,
    10**400,
    float("nan"),
    "",
    "\0",
    "../a",
    "a" * 999,
    [],
    [[]],
    {},
]

# A mutation may cause a warning, such as NumPy's for a header in Python 2's format.
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def mutate_bytes(content, generator):
    """Change a few bytes, tokens or spans, mostly near the start, where headers are."""
    content = bytearray(content)
    for _ in range(generator.choice([1, 1, 2, 4])):
        offset = int(len(content) * generator.random() ** generator.choice([1, 3]))
        token = generator.choice(FUZZ_TOKENS)
        match generator.randrange(6):
            case 0 | 1:
                content[offset : offset + 1] = generator.randbytes(1)
            case 2:
                content[offset : offset + len(token)] = token
            case 3:
                content[offset:] = re.sub(rb"\w+", lambda _, x=token: x, content[offset:], count=1)
            case 4:
                del content[offset : offset + generator.choice([1, 8, len(content)])]
            case 5:
                content[offset:offset] = token
    return bytes(content)


def mutate_tree(tree, generator):
    """Delete one node of a JSON value, or replace it with a value of another type."""
    if not isinstance(tree, dict | list) or not tree or generator.random() < 0.1:
        return generator.choice(FUZZ_VALUES)
    tree = tree.copy()
    key = generator.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    if generator.random() < 0.1:
        del tree[key]
    else:
        tree[key] = mutate_tree(tree[key], generator)
    return tree


def mutate_json(content, generator):
    if generator.random() < 0.3:
        return mutate_bytes(content, generator)
    return json.dumps(mutate_tree(json.loads(content), generator)).encode()


def create_archive(member, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as file:
        file.writestr("flow.npy", member)
    return buffer.getvalue()


@contextlib.contextmanager
def assert_low_peak_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def fuzz_reader(content, read, mutate=mutate_bytes):
    read(content)
    rejected_count = 0
    with assert_low_peak_memory():
        for seed in range(ROUND_COUNT):
            mutated = mutate(content, random.Random(seed))
            try:
                read(mutated)
            except InputError:
                rejected_count += 1
            except Exception as error:
                raise AssertionError(f"seed {seed} gave {mutated[:300]!r}") from error
    assert rejected_count > ROUND_COUNT / 10


def fuzz_file(path, read, mutate=mutate_bytes, pack=bytes):
    def write_and_read(content):
        Path(path).write_bytes(pack(content))
        read(Path(path))

    fuzz_reader(Path(path).read_bytes(), write_and_read, mutate)


@pytest.mark.parametrize("suffix", [".flo", ".png", ".pfm", ".npy", ".npz"])
def test_read_flow_accepts_or_rejects_mutated_file(suffix):
    write_flow(f"a{suffix}", FIELD[..., :2])
    fuzz_file(f"a{suffix}", read_flow)


@pytest.mark.parametrize(
    "suffix", [".bmp", ".jp2", ".jpg", ".png", ".ppm", ".tif", ".webp", ".avif"]
)
def test_read_image_accepts_or_rejects_mutated_file(suffix):
    image = Image.fromarray(FIELD.astype(np.uint8))
    image.save(f"a{suffix}")
    read_image(f"a{suffix}")  # Imports the decoders before memory is measured.
    fuzz_file(f"a{suffix}", read_image)


def test_read_flow_accepts_or_rejects_mutated_archive_member():
    write_flow("a.npy", FIELD[..., :2])
    fuzz_file(Path("a.npy").rename("a.npz"), read_flow, pack=create_archive)


@pytest.mark.parametrize("suffix", [".npy", ".npz"])
def test_read_normals_and_depth_accept_or_reject_mutated_file(suffix):
    write_normals(f"a{suffix}", FIELD)
    fuzz_file(f"a{suffix}", read_normals)
    (np.save if suffix == ".npy" else np.savez_compressed)("depth", FIELD[..., 0])
    fuzz_file(f"depth{suffix}", read_depth)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "fx = 525, fy = 525  # Pixels\ncx = 319.5, cy = 239.5"),
        ("a.csv", "525,0,319.5\n0,525,239.5\n0,0,1"),
        ("a.json", '{"fx": 525, "fy": 525, "ppx": 319.5, "ppy": 239.5}'),
        ("a.json", '{"intrinsic_matrix": [525, 0, 0, 0, 525, 0, 319.5, 239.5, 1]}'),
    ],
)
def test_read_intrinsics_accepts_or_rejects_mutated_file(name, text):
    def read(path):
        camera = read_intrinsics(path)
        assert camera.shape == (4,)
        assert np.isfinite(camera).all()

    Path(name).write_text(text)
    fuzz_file(name, read, mutate_json if name.endswith("json") else mutate_bytes)


def test_open_model_restores_exactly_or_rejects_mutated_file():
    def read(path):
        module, variables = open_model(path)
        assert module == MODULE
        np.testing.assert_equal(variables, {"params": {"w": FIELD}})

    flowunc.Model(MODULE, {"params": {"w": FIELD}}).save("model")
    fuzz_file("model", read)


def test_open_model_accepts_or_rejects_mutated_header_without_checksum():
    def pack(content):
        arrays = {"params/w": FIELD, "params/b": FIELD}
        return safetensors.numpy.save(arrays, {"flowunc": content.decode(errors="replace")})

    header = {"format": 1, "module": module_spec.serialize_module(MODULE), "halved": ["params/w"]}
    Path("model").write_text(json.dumps(header))
    fuzz_file("model", open_model, mutate_json, pack)


def test_open_model_rejects_mutated_checkpoint():
    def read(path):
        with pytest.raises(InputError) as error_info:  # Even unmutated, it is incomplete.
            open_model(path)
        if "does not match RAFT" not in str(error_info.value):
            raise error_info.value

    kernel = np.ones((2, 2, 1, 5), np.float32)
    arrays = {"update_block.gru.convz1.weight": kernel, "fnet.conv1.bias": FIELD[0, 0]}
    safetensors.numpy.save_file(arrays, "raft.pth")
    fuzz_file("raft.pth", read)


def test_read_metadata_accepts_or_rejects_mutated_file():
    def read(path):
        if (stored_metadata := read_metadata(path)) is None:
            raise InputError("not a run directory")
        check_metadata_matches(Path(), stored_metadata, metadata)

    module = {
        "kind": "custom",
        "name": "Mine",
        "fields": {"inner": module_spec.serialize_module(MODULE)},
    }
    metadata = encode_metadata({"module": module, "config": {"train": {"seed": 1}}})
    Path("run.json").write_bytes(metadata)
    fuzz_file("run.json", read, mutate_json)


def test_output_directory_accepts_or_rejects_mutated_manifest():
    write_flow("flow/a.flo", FIELD[..., :2])
    write_manifest(Path())
    fuzz_file(
        MANIFEST_FILENAME, lambda _: list_replaceable_entries(Path(), overwrite=True), mutate_json
    )


@pytest.mark.parametrize(
    ("pattern", "mutate"), [(INDEX_FILENAME, mutate_json), ("*.array_record-*", mutate_bytes)]
)
def test_open_dataset_accepts_or_rejects_mutated_prepared_dataset(pattern, mutate):
    toys["write_pairs"]("pairs", 1)
    write_prepared(open_dataset("pairs"), "prepared")
    [path] = Path("prepared").glob(pattern)
    fuzz_file(path, lambda _: [item["flow"] for item in open_dataset("prepared")], mutate)


def test_open_dataset_accepts_or_rejects_mutated_framenet_split_list():
    Path("scannet-frames/scene0").mkdir(parents=True)
    lists = {"train": [["/a/scene0/frame-0-color.png"]], "test": [["/a/scene0/frame-1-color.png"]]}
    Path(FRAMENET_SPLIT_LIST).write_bytes(pickle.dumps(lists, 2))
    fuzz_file(FRAMENET_SPLIT_LIST, lambda _: open_dataset(".", kind="framenet"))


@pytest.mark.parametrize(
    "override", ["train.steps=20", "crop=288,960", "weights=3,1", "augmentation={'erase': 0.1}"]
)
def test_apply_override_accepts_or_rejects_mutated_text(override):
    apply_to_config = functools.partial(apply_override, read_config("finetune")[0])
    fuzz_reader(override.encode(), lambda content: apply_to_config(os.fsdecode(content)))


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_read_flow_rejects_oversized_compressed_header(method):
    header = b"\x93NUMPY\2\0" + struct.pack("<I", 2**24) + bytes(2**24)
    Path("a.npz").write_bytes(create_archive(header, method))
    with assert_low_peak_memory(), pytest.raises(InputError, match=r"not an \.npz file"):
        read_flow("a.npz")


def test_open_dataset_rejects_oversized_memo_index_in_split_list():
    Path("scannet-frames").mkdir()
    Path(FRAMENET_SPLIT_LIST).write_bytes(b"\x80\2}r" + struct.pack("<I", 2**22) + b".")
    with assert_low_peak_memory(), pytest.raises(InputError, match="not FrameNet's lists"):
        open_dataset(".", kind="framenet")
