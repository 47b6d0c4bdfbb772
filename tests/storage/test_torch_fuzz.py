"""Seeded fuzzing of the .pth reader. Set FLOWUNC_FUZZ_ITERATIONS for a longer run.

Any file either loads or raises a one-line `InputError`, within the memory bound of `read_bytes`.
"""

import argparse
import collections
import os
import pickletools
import runpy
import zipfile
from pathlib import Path
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest

from flowunc import InputError

writer = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("torch_writer.py"))))
each_format = pytest.mark.parametrize("file_format", ["zip", "legacy"])
ITERATION_COUNT = int(os.environ.get("FLOWUNC_FUZZ_ITERATIONS", "250"))
BOUNDARY_INTEGERS = [0, 1, 2, 255, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 2**62, 2**63, 2**64 - 1]


def make_checkpoint():
    storage, flags = writer.Storage(np.arange(12, dtype=np.float32)), {"neg": True}
    tensor = writer.make_tensor(np.complex64([1j, 2]))
    untyped = writer.Storage(np.arange(8, dtype=np.uint8)), 0, (2,), (2,), False, {}
    state = collections.OrderedDict(
        view=writer.make_view(storage, 1, (2, 3), (1, 2), flags),
        parameter=writer.Call("torch._utils._rebuild_parameter", tensor, True, {}),
        annotated=writer.Call(
            "torch._tensor._rebuild_from_type_v2",
            writer.get_global("torch._utils._rebuild_tensor_v3"),
            writer.get_global("torch.Tensor"),
            (*untyped, writer.get_global("torch.uint16")),
            {"note": 1},
        ),
    )
    state._metadata = {"": {"version": 1}}
    return {"model": state, "args": argparse.Namespace(rate=0.1, sizes={1}, seed=[2**70, b"ab"])}


def mutate_bytes(data, random):
    data = bytearray(data)
    for _ in range(random.randint(1, 3)):
        index, source = random.randrange(len(data)), random.randrange(len(data))
        match random.randrange(5):
            case 0:
                data[index] ^= 1 << random.randrange(8)
            case 1:
                data[index] = random.randrange(256)
            case 2:
                width = random.choice([1, 2, 4, 8])
                value = random.choice(BOUNDARY_INTEGERS).to_bytes(8, "little")
                data[index : index + width] = value[:width]
            case 3:
                del data[index : index + random.randint(1, 8)]
            case 4:
                data[index:index] = data[source : source + random.randint(1, 16)]
    return bytes(data)


def mutate_opcodes(pickled, random):
    """Replace, insert or delete whole opcodes, so that the mutation passes the tokenizer."""
    starts = [position for _, _, position in pickletools.genops(pickled)]
    opcodes = [pickled[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]
    integers = [
        b"\x8a\x09" + x.to_bytes(9, "little", signed=True) for x in [-1, *BOUNDARY_INTEGERS]
    ]
    memo_reads = [b"h" + bytes([index]) for index in range(60)]
    for _ in range(random.randint(1, 2)):
        index = random.randrange(len(opcodes))
        replacement = random.choice(random.choice([opcodes, integers, memo_reads]))
        match random.randrange(4):
            case 0:
                opcodes[index] = replacement
            case 1:
                opcodes.insert(index, replacement)
            case 2:
                opcodes.insert(index, b"0" + replacement)  # Replaces the top of the stack.
            case 3:
                del opcodes[index]
    return b"".join(opcodes)


def assert_loads_or_rejects(read_bytes, generate_file):
    outcomes = collections.Counter()
    for seed in range(ITERATION_COUNT):
        data = generate_file(Random(seed))
        try:
            # The budget's constant term lets a tiny file expand to 4 MiB, which may be copied.
            arrays = read_bytes(data, max_byte_count=3 * 2**22)
        except InputError:
            outcomes["rejected"] += 1
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise
        else:
            outcomes["loaded"] += 1
            # Copying reads every element, so an out-of-bounds view would be likely to crash.
            assert sum(x.copy().nbytes for x in arrays.values()) <= 16 * len(data) + 2**22, seed
    assert set(outcomes) == {"loaded", "rejected"}


@pytest.mark.parametrize("container", ["zip", "deflated", "legacy"])
def test_read_checkpoint_loads_or_rejects_mutated_files(read_bytes, container):
    if container == "deflated":
        data = writer.pack_zip(*writer.dump_pickle(make_checkpoint(), "zip"), zipfile.ZIP_DEFLATED)
    else:
        data = writer.dump_checkpoint(make_checkpoint(), container)
    assert len(read_bytes(data)) == 3
    assert_loads_or_rejects(read_bytes, lambda random: mutate_bytes(data, random))


@each_format
@pytest.mark.parametrize("mutate", [mutate_bytes, mutate_opcodes])
def test_read_checkpoint_loads_or_rejects_mutated_pickles(read_bytes, file_format, mutate):
    dumps = [writer.dump_pickle(make_checkpoint(), file_format, protocol) for protocol in (2, 5)]

    def generate_file(random):
        pickled, storages = random.choice(dumps)
        return writer.pack_archive(mutate(pickled, random), storages, file_format)

    assert_loads_or_rejects(read_bytes, generate_file)


@each_format
def test_read_checkpoint_loads_random_view_only_if_in_bounds(read_bytes, file_format):
    for seed in range(ITERATION_COUNT):
        random = Random(seed)
        rank, offset = random.randint(0, 3), random.randint(0, 20)
        shape = tuple(random.randint(0, 4) for _ in range(rank))
        strides = tuple(random.randint(0, 8) for _ in range(rank))
        values = np.arange(random.randint(0, 40)).astype(random.choice([*writer.STORAGE_CLASSES]))
        content = {"weight": writer.make_view(writer.Storage(values), offset, shape, strides)}
        data = writer.dump_checkpoint(content, file_format)
        indices = offset + np.tensordot(np.array(strides, int), np.indices(shape), 1)
        if np.all(indices < values.size):
            np.testing.assert_array_equal(read_bytes(data)["weight"], values[indices], strict=True)
        else:
            with pytest.raises(InputError, match="reaches element"):
                read_bytes(data)
