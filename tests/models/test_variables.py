import numpy as np
import pytest

from flowunc import InputError
from flowunc.models.variables import (
    convert_to_ensemble_variables,
    convert_to_member_variables,
    drop_calibration,
    get_calibration,
    merge_trees,
    select_params,
    set_calibration,
)

pytestmark = pytest.mark.quick


def test_set_calibration_round_trips_without_mutating_its_argument():
    variables, coefficients = {"params": {"bias": 1}}, np.arange(4.0)
    calibrated = set_calibration(variables, coefficients)
    assert get_calibration(variables) is None
    assert get_calibration(calibrated) is coefficients
    assert calibrated["calibration"].keys() == {"coefficients"}  # Model files store these keys.
    assert drop_calibration(calibrated) == set_calibration(calibrated, None) == variables


def test_ensemble_variables_separate_member_and_ensemble_calibration():
    member_variables = set_calibration({"params": {"bias": 1}}, 2.0)
    ensemble_variables = convert_to_ensemble_variables(member_variables)
    assert ensemble_variables.keys() == {"params", "member_calibration"}
    assert drop_calibration(ensemble_variables) == ensemble_variables
    assert convert_to_member_variables(set_calibration(ensemble_variables, 3.0)) == member_variables


def test_select_params_matches_joined_path_and_keeps_keys_with_slash():
    params = {"norm": {"dense/kernel/scale": 1.0, "count": 2}, "dense": {"kernel": 3.0}}
    expected = {"norm": {"dense/kernel/scale": 1.0}}
    for param_filter in "norm", ["norm/dense"], lambda path: path.endswith("kernel/scale"):
        assert select_params(params, param_filter) == expected


@pytest.mark.parametrize("param_filter", [[], "", "count", "dens"])
def test_select_params_rejects_filter_that_selects_nothing_trainable(param_filter):
    with pytest.raises(InputError, match="no parameter matches"):
        select_params({"count": 2, "dense": {"kernel": 3.0}}, param_filter)


def test_merge_trees_keeps_empty_subtrees_and_unselected_leaves():
    base = {"empty": {}, "layer": {"bias": 1.0}, "filled": {}, "pair": (1.0, 2)}
    overrides = {"layer": {}, "filled": {"bias": 3.0}, "pair": (4.0, None)}
    assert merge_trees(base, overrides) == base | {"filled": {"bias": 3.0}, "pair": (4.0, 2)}
