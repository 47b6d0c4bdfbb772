"""Writes PyTorch's two formats without PyTorch. tests_torch/ checks it against `torch.load`."""

import io
import pickle
import sys
import types
import zipfile
from collections import OrderedDict
from unittest import mock

import numpy as np

STORAGE_CLASSES = {
    "bool": "BoolStorage",
    "uint8": "ByteStorage",
    "int64": "LongStorage",
    "float16": "HalfStorage",
    "float32": "FloatStorage",
    "float64": "DoubleStorage",
    "complex64": "ComplexFloatStorage",
}
# In `sys.modules` while pickling, because the pickler checks that each global can be imported.
_FAKE_MODULES = {
    name: types.ModuleType(name) for name in ("torch", "torch._utils", "torch._tensor")
}


def get_global(qualified_name):
    module_name, name = qualified_name.rsplit(".", 1)
    attributes = vars(_FAKE_MODULES[module_name])
    return attributes.setdefault(name, type(name, (), {"__module__": module_name}))


class Call:
    def __init__(self, function, *arguments):
        self.function = get_global(function) if isinstance(function, str) else function
        self.arguments = arguments

    def __reduce__(self):
        return self.function, self.arguments


class Storage:
    """`overrides` replace fields of the persistent ID; `view` is the older format's last one."""

    def __init__(self, values, view=None, **overrides):
        self.values, self.view, self.overrides = np.ravel(values), view, overrides


def make_view(storage, offset, shape, strides, *flags):
    arguments = storage, offset, shape, strides, False, OrderedDict(), *flags
    return Call("torch._utils._rebuild_tensor_v2", *arguments)


def make_tensor(array):
    array = np.array(array, order="C")
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return make_view(Storage(array), 0, array.shape, strides)


class _Pickler(pickle.Pickler):
    def __init__(self, file, protocol, is_legacy):
        super().__init__(file, protocol)
        self.is_legacy, self.keys = is_legacy, {}

    def persistent_id(self, value):
        if not isinstance(value, Storage):
            return None
        fields = {
            "tag": "storage",
            "storage_class": get_global(f"torch.{STORAGE_CLASSES[value.values.dtype.name]}"),
            "key": self.keys.setdefault(value, str(len(self.keys))),
            "device": "cuda:0",
            "element_count": value.values.size,
        }
        return *(fields | value.overrides).values(), *[value.view] * self.is_legacy


def dump_pickle(content, file_format, protocol=2):
    """Return the pickle, and its storages' values by key."""
    pickler = _Pickler(stream := io.BytesIO(), protocol, file_format == "legacy")
    with mock.patch.dict(sys.modules, _FAKE_MODULES):
        pickler.dump(content)
    return stream.getvalue(), {key: storage.values for storage, key in pickler.keys.items()}


def pack_zip(pickled, storages, compression=zipfile.ZIP_STORED, byte_order="little"):
    entries = {"data.pkl": pickled, "byteorder": byte_order, "version": "3\n"}
    for key, values in storages.items():
        entries[f"data/{key}"] = (values.byteswap() if byte_order == "big" else values).tobytes()
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, data in entries.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data, compression)
    return stream.getvalue()


def pack_legacy(pickled, storages):
    header = 0x1950A86A20F9469CFC6C, 1001, {"protocol_version": 1001, "little_endian": True}
    return b"".join(
        [
            *(pickle.dumps(value, 2) for value in header),
            pickled,
            pickle.dumps(list(storages), 2),
            *(x.size.to_bytes(8, "little") + x.tobytes() for x in storages.values()),
        ]
    )


def pack_archive(pickled, storages, file_format):
    return {"zip": pack_zip, "legacy": pack_legacy}[file_format](pickled, storages)


def dump_checkpoint(content, file_format, protocol=2):
    return pack_archive(*dump_pickle(content, file_format, protocol), file_format)
