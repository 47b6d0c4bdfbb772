"""Pure functions on Flax variable trees: paths, filters, calibration and ensemble stacking.

A path is a tuple of dictionary keys, because a key may itself contain "/". The value at a path is
an array of any dtype, or a pytree such as a tuple, an `nn.Partitioned` box or an empty dictionary.

An ensemble's variables are its member's, with a leading member axis on every array. The members'
calibration collection gets the prefix "member_", so that the ensemble can have its own.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax import Array
from jax.typing import ArrayLike

from flowunc.errors import InputError
from flowunc.ops.numerics import promote_to_float32

# A path prefix such as "head", a predicate on "/"-separated paths, or None for every path.
type PathFilter = str | Callable[[str], bool] | None
type ParamFilter = PathFilter | Sequence[str]
type VariablePath = tuple[Hashable, ...]
type VariableTree = dict[str, Any]

CALIBRATION_COLLECTION = "calibration"
_COEFFICIENTS_KEY = "coefficients"
_MEMBER_PREFIX = "member_"


def flatten_variables(tree: Mapping[str, Any]) -> dict[VariablePath, Any]:
    """Maps each path to its value. An empty dictionary is a value, so it is not lost."""
    flat_tree = traverse_util.flatten_dict(dict(tree), keep_empty_nodes=True)
    return {path: {} if x is traverse_util.empty_node else x for path, x in flat_tree.items()}


def unflatten_variables(flat_tree: dict[VariablePath, Any]) -> VariableTree:
    """Inverts `flatten_variables`, with plain dictionaries."""
    return traverse_util.unflatten_dict(flat_tree)


def format_path(path: VariablePath) -> str:
    """Joins `path` with "/", for filters and messages. The result cannot be split again."""
    return "/".join(map(str, path))


def get_array_types(tree: Mapping[str, Any]) -> dict[VariablePath, jax.ShapeDtypeStruct]:
    """Maps the path of each array to its shape and dtype.

    The path continues into tuples and other containers, but boxes add nothing to it.
    """
    array_types = {}
    for path, value in flatten_variables(tree).items():
        for key_path, node in jax.tree.leaves_with_path(value, nn.meta.is_axis_metadata):
            suffix = [jax.tree_util.keystr((key,), simple=True) for key in key_path]
            for leaf in jax.tree.leaves(node):
                array_types[*path, *suffix] = jax.ShapeDtypeStruct(np.shape(leaf), get_dtype(leaf))
    return array_types


def get_dtype(leaf: Any) -> Any:
    """Returns the dtype that an array, a PRNG key or a Python scalar has under `jax.jit`."""
    return jax.dtypes.result_type(leaf)


def is_prng_key(leaf: Any) -> bool:
    """Returns whether `leaf` is an array of typed PRNG keys, which NumPy cannot represent."""
    return jnp.issubdtype(get_dtype(leaf), jax.dtypes.prng_key)


def is_differentiable(leaf: Any) -> bool:
    """Returns whether `leaf` is floating-point or complex, unlike integers, booleans and keys."""
    return jnp.issubdtype(get_dtype(leaf), jnp.inexact)


def select_differentiable(tree: Any) -> Any:
    """Replaces each leaf that has no gradient with None, which JAX and optax skip."""
    return jax.tree.map(lambda leaf: leaf if is_differentiable(leaf) else None, tree)


def promote_floats(tree: Any) -> Any:
    """Converts each floating-point leaf to at least float32, in which small updates accumulate."""
    return jax.tree.map(lambda x: promote_to_float32(x) if is_differentiable(x) else x, tree)


def cast_like(tree: Any, reference: Any) -> Any:
    """Converts each floating-point leaf to the dtype of the same leaf of `reference`."""
    return jax.tree.map(
        lambda x, y: jnp.asarray(x, get_dtype(y)) if is_differentiable(x) else x, tree, reference
    )


def select_params(params: VariableTree, param_filter: ParamFilter) -> VariableTree:
    """Returns the subtree of differentiable parameters that `param_filter` matches.

    Raises:
        InputError: If `param_filter` is empty, or one of its path filters matches none of them.
    """
    flat_params = flatten_variables(params)
    candidates = {path: select_differentiable(value) for path, value in flat_params.items()}
    selected: dict[VariablePath, Any] = {}
    is_sequence = isinstance(param_filter, Sequence) and not isinstance(param_filter, str)
    path_filters: Any = param_filter if is_sequence and param_filter else [param_filter]
    for path_filter in path_filters:
        matched = {
            path: value
            for path, value in candidates.items()
            if jax.tree.leaves(value) and _matches_path(path_filter, format_path(path))
        }
        if not matched:
            raise InputError(
                f"no parameter matches {path_filter!r} and has a floating-point dtype; "
                f"the module has {list(params)}"
            )
        selected |= matched
    return unflatten_variables(selected)


def make_param_mask(params: VariableTree, param_filter: ParamFilter) -> VariableTree:
    """Returns a tree prefix of `params`, with True at each path that `select_params` selects."""
    selected = flatten_variables(select_params(params, param_filter))
    return unflatten_variables({path: path in selected for path in flatten_variables(params)})


def merge_trees(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> VariableTree:
    """Returns the union of two trees, in which the arrays of `overrides` replace those of `base`.

    A None in `overrides`, such as `select_differentiable` leaves, keeps the array of `base`.
    """
    flat_base, flat_overrides = flatten_variables(base), flatten_variables(overrides)
    merged = flat_base | flat_overrides
    for path in flat_base.keys() & flat_overrides.keys():
        if any(map(_is_none, jax.tree.leaves(merged[path], _is_none))):
            merged[path] = jax.tree.map(
                lambda new, old: old if new is None else new,
                merged[path],
                flat_base[path],
                is_leaf=_is_none,
            )
    # An empty dictionary must not replace the other tree's subtree at its path.
    parents = {path[:depth] for path in merged for depth in range(len(path))}
    return unflatten_variables({path: x for path, x in merged.items() if path not in parents})


def get_calibration(variables: Mapping[str, Any]) -> Array | None:
    """Returns the (4,) calibration coefficients, or None if `variables` has no calibration."""
    return variables.get(CALIBRATION_COLLECTION, {}).get(_COEFFICIENTS_KEY)


def set_calibration(variables: Mapping[str, Any], coefficients: ArrayLike | None) -> VariableTree:
    """Returns a copy of `variables` with these (4,) coefficients. None removes the calibration."""
    # The module may have variables of its own in a collection of this name.
    collection = {**variables.get(CALIBRATION_COLLECTION, {}), _COEFFICIENTS_KEY: coefficients}
    if coefficients is None:
        del collection[_COEFFICIENTS_KEY]
    others = {name: tree for name, tree in variables.items() if name != CALIBRATION_COLLECTION}
    return others | {CALIBRATION_COLLECTION: collection} if collection else others


def drop_calibration(variables: Mapping[str, Any]) -> VariableTree:
    """Returns a copy of `variables` without its calibration. Ensemble members keep theirs."""
    return set_calibration(variables, None)


def make_identity_calibration() -> Array:
    """Returns the coefficients that leave a prediction unchanged."""
    return jnp.zeros(4)


def is_calibration_collection(collection: str) -> bool:
    """Returns whether `collection` names the calibration of a model or of its members."""
    return collection.endswith(CALIBRATION_COLLECTION)


def convert_to_ensemble_variables(variables: Mapping[str, Any]) -> VariableTree:
    """Converts stacked member variables to an ensemble's, by prefixing their calibration."""
    return {
        _MEMBER_PREFIX + name if is_calibration_collection(name) else name: tree
        for name, tree in variables.items()
    }


def convert_to_member_variables(variables: Mapping[str, Any]) -> VariableTree:
    """Inverts `convert_to_ensemble_variables`, and drops the ensemble-level calibration."""
    return {
        name.removeprefix(_MEMBER_PREFIX) if is_calibration_collection(name) else name: tree
        for name, tree in drop_calibration(variables).items()
    }


def stack_members(trees: Sequence[Mapping[str, Any]]) -> VariableTree:
    """Stacks trees of one structure along a new leading member axis, on the host."""

    def stack_leaves(*leaves: Any) -> Any:
        return jnp.stack(leaves) if is_prng_key(leaves[0]) else np.stack(leaves)

    plain_trees = [unflatten_variables(flatten_variables(tree)) for tree in trees]
    return jax.tree.map(stack_leaves, *jax.device_get(plain_trees))


def select_members(stacked: Any, index: Any) -> Any:
    """Indexes the member axis of every leaf, with an integer or an array of integers."""
    return jax.tree.map(lambda leaf: leaf[index], stacked)


def _matches_path(path_filter: PathFilter, path: str) -> bool:
    if isinstance(path_filter, str):
        return f"{path}/".startswith(f"{path_filter}/")
    return path_filter is None or (callable(path_filter) and path_filter(path))


def _is_none(value: Any) -> bool:
    return value is None
