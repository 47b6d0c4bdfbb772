"""The globals that a PyTorch checkpoint may name. None is ever imported or called."""

from typing import NamedTuple


class StorageType(NamedTuple):
    dtype_name: str
    element_size: int


_STORAGE_TYPES_BY_PREFIX = {
    "Bool": StorageType("bool", 1),
    "Byte": StorageType("uint8", 1),
    "Char": StorageType("int8", 1),
    "Short": StorageType("int16", 2),
    "Int": StorageType("int32", 4),
    "Long": StorageType("int64", 8),
    "Half": StorageType("float16", 2),
    "BFloat16": StorageType("bfloat16", 2),
    "Float": StorageType("float32", 4),
    "Double": StorageType("float64", 8),
    "ComplexFloat": StorageType("complex64", 8),
    "ComplexDouble": StorageType("complex128", 16),
    "QInt8": StorageType("qint8", 1),
    "QInt32": StorageType("qint32", 4),
    "QUInt8": StorageType("quint8", 1),
    "QUInt4x2": StorageType("quint4x2", 1),
    "QUInt2x4": StorageType("quint2x4", 1),
}
STORAGE_TYPES = {
    f"{module}.{prefix}Storage": storage_type
    for module in ("torch", "torch.cuda")
    for prefix, storage_type in _STORAGE_TYPES_BY_PREFIX.items()
} | {"torch.storage.UntypedStorage": StorageType("uint8", 1)}

# NumPy knows these by the same names, once JAX has registered the extended ones.
ARRAY_DTYPE_NAMES = {
    "bool",
    *(f"{prefix}{bit_count}" for prefix in ("int", "uint") for bit_count in (8, 16, 32, 64)),
    *("bfloat16", "float16", "float32", "float64"),
    *("bcomplex32", "complex32", "complex64", "complex128"),
    *(f"float8_{x}" for x in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e5m3fnu", "e8m0fnu")),
}
_OTHER_DTYPE_NAMES = {
    *("qint8", "qint32", "quint8", "quint4x2", "quint2x4", "float4_e2m1fn_x2"),
    *("bits8", "bits16", "bits1x8", "bits2x4", "bits4x2"),
    *(f"{prefix}{bit_count}" for prefix in ("int", "uint") for bit_count in range(1, 8)),
}

# Each takes (storage, offset, shape, strides, ...).
REBUILD_V1 = "torch._utils._rebuild_tensor"
REBUILD_V2 = "torch._utils._rebuild_tensor_v2"
REBUILD_V3 = "torch._utils._rebuild_tensor_v3"
# Takes (function, class, arguments, attributes).
REBUILD_WITH_ATTRIBUTES = "torch._tensor._rebuild_from_type_v2"
# Each takes a tensor as its first argument.
TENSOR_WRAPPERS = {
    "torch.nn.parameter.Parameter",
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_parameter_with_state",
    "torch._utils._rebuild_device_tensor_from_cpu_tensor",
}
# Allowed beside the state dict, but not in it.
UNSUPPORTED_TENSOR_TYPES = {
    "torch._utils._rebuild_qtensor": "quantized",
    "torch._utils._rebuild_sparse_tensor": "sparse",
    "torch._utils._rebuild_nested_tensor": "nested",
    "torch._utils._rebuild_meta_tensor_no_storage": "on the meta device",
    "torch._utils._rebuild_wrapper_subclass": "a wrapper subclass",
    "torch._utils._rebuild_device_tensor_from_numpy": "saved from a device without storages",
}
TENSOR_FUNCTIONS = {
    *(REBUILD_V1, REBUILD_V2, REBUILD_V3, REBUILD_WITH_ATTRIBUTES),
    *TENSOR_WRAPPERS,
    *UNSUPPORTED_TENSOR_TYPES,
}
MAPPING_CLASSES = {"collections.OrderedDict", "collections.defaultdict"}

_PATH_CLASSES = ("PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath")
_NUMPY_FUNCTIONS = ("multiarray.scalar", "multiarray._reconstruct", "numeric._frombuffer")
# What training scripts store beside the weights: arguments, metrics, random and scheduler states.
_PLAIN_DATA_BY_MODULE = {
    "_codecs": ("encode",),
    "argparse": ("Namespace",),
    "builtins": (
        *("bytearray", "bytes", "complex", "dict", "float", "frozenset", "int", "list", "long"),
        *("range", "set", "slice", "xrange"),
    ),
    "collections": ("Counter", "deque"),
    "datetime": ("date", "datetime", "timedelta", "timezone"),
    "numpy": ("dtype", "ndarray"),
    "numpy._core": _NUMPY_FUNCTIONS,
    "numpy.core": _NUMPY_FUNCTIONS,
    "pathlib": _PATH_CLASSES,
    "pathlib._local": _PATH_CLASSES,
    "torch": (
        *("Size", "Tensor", "device", "serialization._get_layout", "storage.TypedStorage"),
        *("per_tensor_affine", "per_tensor_symmetric", "per_channel_affine"),
        *("per_channel_symmetric", "per_channel_affine_float_qparams"),
        *ARRAY_DTYPE_NAMES,
        *_OTHER_DTYPE_NAMES,
    ),
    "types": ("SimpleNamespace",),
}

ALLOWED_GLOBALS = frozenset(
    {
        *STORAGE_TYPES,
        *TENSOR_FUNCTIONS,
        *MAPPING_CLASSES,
        *(f"{module}.{name}" for module, names in _PLAIN_DATA_BY_MODULE.items() for name in names),
        *(
            f"{module}.{prefix}Tensor"
            for module in ("torch", "torch.cuda", "torch.sparse", "torch.cuda.sparse")
            for prefix in _STORAGE_TYPES_BY_PREFIX
        ),
    }
)
