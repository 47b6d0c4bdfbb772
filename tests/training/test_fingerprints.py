import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import optax
import pytest

import flowunc
from flowunc import InputError
from flowunc.training.examples import Examples
from flowunc.training.feed import create_batch_source
from flowunc.training.fingerprints import RunFingerprints
from flowunc.training.step import TrainingState

STATE = TrainingState({"params": {"w": np.zeros((2, 2), np.float32)}}, None, (np.float32,))
VALUES = np.random.default_rng(0).random((600, 4), np.float32)
BATCHES = [{"x": rows} for rows in VALUES.reshape(100, 6, 4)]


def record_fingerprints(recorded, data=(), optimizer=None, steps=100):
    """Checks the arguments against `recorded` at step 50, and returns the new record."""
    records = []
    run_directory = SimpleNamespace(
        path=Path("run"),
        checkpoint_step=50,
        read_record=lambda _: recorded,
        stage_record=lambda _, value: records.append(json.dumps(value)),
    )
    step_function = SimpleNamespace(
        optimizer=optimizer,
        trainable=None,
        apply_module=lambda params, *_: (params["w"], {}),
        apply_loss=lambda output, _: (output.sum(), {}),
    )
    fingerprints = RunFingerprints(run_directory, steps, {})
    fingerprints.check_inputs(flowunc.Model(None, {}), create_batch_source(data))
    fingerprints.check_step(step_function, STATE, ())
    return json.loads(records[0])


def replace_batch(index):
    return [{"x": 1 - x["x"]} if n == index else x for n, x in enumerate(BATCHES)]


def test_sequence_may_change_only_after_the_steps_taken():
    recorded = record_fingerprints(None, BATCHES)
    for data in replace_batch(50), BATCHES * 2, iter(BATCHES):
        record_fingerprints(recorded, data)
    with pytest.raises(InputError, match="`x` of batch 49 has other values"):
        record_fingerprints(recorded, replace_batch(49))
    with pytest.raises(InputError, match="had 100 batches, not 49"):
        record_fingerprints(recorded, BATCHES[:49])
    with pytest.raises(InputError, match="`x` of batch 0 has other values"):
        record_fingerprints(recorded, iter(BATCHES[1:]))


def test_examples_tolerate_rounding_and_another_device_count_but_not_one_other_row():
    recorded = record_fingerprints(None, Examples({"x": VALUES}, 2))
    record_fingerprints(recorded, Examples({"x": VALUES.astype(np.float16)}, 2))
    record_fingerprints(recorded | {"device_count": 99}, Examples({"x": VALUES}, 4))
    with pytest.raises(InputError, match="its batch was 2, not 4"):
        record_fingerprints(recorded, Examples({"x": VALUES}, 4))
    changed = np.where(np.arange(600)[:, None] == 599, 0, VALUES)
    with pytest.raises(InputError, match="`x` of row 598 has other values"):
        record_fingerprints(recorded | {"environment": {}}, Examples({"x": changed}, 2))


def test_function_is_compared_only_if_it_is_repeatable_and_the_versions_match(random):
    recorded = record_fingerprints(None, lambda key: BATCHES[0])
    record_fingerprints(recorded, lambda key: {"x": random.random((6, 4))})
    record_fingerprints(recorded | {"environment": {}}, lambda key: BATCHES[1])
    with pytest.raises(InputError, match="`data` changed"):
        record_fingerprints(recorded, lambda key: BATCHES[1])


def test_schedule_may_stretch_with_the_steps_but_not_change_its_peak_or_settings():
    def build_adamw(peak, steps, **options):
        schedule = optax.warmup_cosine_decay_schedule(0, peak, steps // 10, steps)
        return optax.adamw(schedule, **options)

    recorded = record_fingerprints(None, optimizer=build_adamw(1e-3, 100))
    stretched = record_fingerprints(recorded, optimizer=build_adamw(1e-3, 3000), steps=3000)
    doubled = stretched["optimizer"] | {"rates": [2 * x for x in stretched["optimizer"]["rates"]]}
    with pytest.raises(InputError, match="learning rate differs"):
        record_fingerprints(stretched | {"optimizer": doubled}, optimizer=build_adamw(1e-3, 100))
    with pytest.raises(InputError, match="weight decay"):
        record_fingerprints(recorded, optimizer=build_adamw(1e-3, 100, weight_decay=0))


def test_corrupt_record_is_named():
    with pytest.raises(InputError, match=r"fingerprints\.json: is corrupt"):
        record_fingerprints({"data": 1})
