"""Several devices and several processes, all on the local machine."""

import contextlib
import functools
import json
import math
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

from flowunc.cli.main import main

CONFIG = str(Path(__file__).with_name("ensemble_config.py"))
TOY_CONFIG = str(Path(__file__).with_name("toy_config.py"))
EIGHT_DEVICE_SCRIPT = """
import os, sys, jax, numpy as np, pytest, flowunc
from flowunc.losses import flow_loss
from flowunc.training.config import read_config
from flowunc.training.feed import create_batch_source
from flowunc.training.strategies import create_strategy

config, build = read_config(sys.argv[1])
train = lambda **changes: flowunc.train(**build(config) | changes, config=config.to_dict())
devices = np.array(jax.devices())
with pytest.raises(flowunc.InputError, match="must divide 4 member.s., got size 8"):
    train(mesh=jax.make_mesh((8,), ("members",)))
with pytest.raises(flowunc.InputError, match="divisible by 3 device.*got 8"):
    train(mesh=jax.sharding.Mesh(devices[:6].reshape(2, 3), ("members", "data")))
train(run=sys.argv[2], steps=4)
train(run=sys.argv[2], steps=8, mesh=jax.make_mesh((2, 2), ("members", "data")))

arguments = build(config)
strategy = create_strategy(arguments["model"], loss=flow_loss, optimizer=arguments["optimizer"])
batches = strategy.read_batches(create_batch_source(arguments["data"]), 0, repeat=True)
batch = strategy.shard_batch(next(batches))
state = strategy.init_state(batch)
assert {x.addressable_data(0).shape[0] for x in jax.tree.leaves(state)} == {1}
print(strategy.train_step.lower(state, batch, 0).compile().as_text())
"""


def build_environment(device_count, **variables):
    flags = f"--xla_force_host_platform_device_count={device_count}"
    variables = {name: json.dumps(value) for name, value in variables.items()}
    return os.environ | {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"} | variables


def assert_same_weights(first, second, rtol=1e-7, atol=2e-5):
    weights = [safetensors.numpy.load_file(run / "model.safetensors") for run in (first, second)]
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=rtol, atol=atol), *weights)


def list_checkpoint_steps(run):
    return sorted(int(path.name) for path in run.glob("checkpoints/*") if path.name.isdigit())


@contextlib.contextmanager
def start_two_hosts(run, *overrides, **variables):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    command = [sys.executable, "-m", "flowunc", "train", CONFIG, *overrides, "-o", str(run)]
    command += ["--coordinator", address, "--hosts", "2", "--host"]
    hosts = [subprocess.Popen([*command, n], env=build_environment(2, **variables)) for n in "01"]
    try:
        yield hosts
    finally:
        for host in hosts:
            host.kill()
            host.wait()


@pytest.fixture(scope="module")
def one_device_run(tmp_path_factory):
    main(["train", CONFIG, "-o", str(run := tmp_path_factory.mktemp("one"))])
    return run


@pytest.fixture(scope="module")
def eight_device_run(tmp_path_factory):
    """A run stopped at step 8, and the compiled step on a mesh of 4 members by 2."""
    command = [
        sys.executable,
        "-c",
        EIGHT_DEVICE_SCRIPT,
        CONFIG,
        run := tmp_path_factory.mktemp("eight"),
    ]
    return run, subprocess.check_output(command, env=build_environment(8), text=True)


def test_run_moved_from_eight_devices_to_four_to_one_matches_one_device(
    eight_device_run, one_device_run
):
    run, _ = eight_device_run
    assert list_checkpoint_steps(run) == [6, 8]
    main(["train", CONFIG, "-o", str(run)])
    assert_same_weights(run, one_device_run)


def parse_device_groups(line):
    """Returns the device groups of one collective, from any of the formats that XLA prints."""
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=(\{\{.*?\}\})", line):
        return json.loads(listed[1].replace("{", "[").replace("}", "]"))
    if mesh := re.search(r"replica_groups=mesh\['\w+'=4,'(\w+)'=2\] \{'(\w+)'\}", line):
        return np.arange(8).reshape(4, 2) if mesh[1] == mesh[2] else np.arange(8).reshape(4, 2).T
    iota = re.search(r"replica_groups=\[(.*?)\]<=\[(.*?)\](?:T\((.*?)\))?", line)
    shape, layout, order = (text and json.loads(f"[{text}]") for text in iota.groups())
    return np.arange(8).reshape(layout).transpose(order or range(len(layout))).reshape(shape)


def test_ensemble_step_exchanges_only_logged_scalars_between_members(eight_device_run):
    within, between = [], []
    collectives = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-[a-z]+"
    for result, rest in re.findall(
        rf"= (.*?) (?:{collectives})(?:-start)?\((.*)", eight_device_run[1]
    ):
        sizes = [math.prod(json.loads(shape)) for shape in re.findall(r"\[[\d,]*\]", result)]
        crosses = any(
            len({device // 2 for device in group}) > 1 for group in parse_device_groups(rest)
        )
        (between if crosses else within).extend(sizes)
    assert 3 * 3 * 3 * 8 in within  # The stem's gradient is summed over a member's two devices.
    # One number per member for each of: loss, EPE, NLL, two norms, and the step of divergence.
    assert 0 < sum(between) <= 4 * 6


def test_two_hosts_killed_then_terminated_match_one_device(tmp_path, one_device_run):
    with start_two_hosts(tmp_path, SIGNAL=signal.SIGKILL) as hosts:  # Each host has two members.
        assert hosts[1].wait(300) == -signal.SIGKILL
    assert list_checkpoint_steps(tmp_path) == [2, 4]
    # Now each member spans both hosts, and only one of them receives SIGTERM, at step 5.
    with start_two_hosts(tmp_path, SIGNAL=signal.SIGTERM, MESH=[[0, 2], [1, 3]]) as hosts:
        assert [host.wait(300) for host in hosts] == [143, 143]
    assert list_checkpoint_steps(tmp_path) == [4, 6]
    main(["train", CONFIG, "-o", str(tmp_path)])
    assert_same_weights(tmp_path, one_device_run)


def test_two_hosts_training_one_network_match_one_device(tmp_path):
    with start_two_hosts(tmp_path / "two", "members=0") as hosts:
        assert [host.wait(300) for host in hosts] == [0, 0]
    main(["train", CONFIG, "members=0", "-o", str(tmp_path / "one")])
    assert_same_weights(tmp_path / "two", tmp_path / "one")


def test_initialize_distributed_rejects_incomplete_options(tmp_path):
    with pytest.raises(SystemExit, match="--coordinator"):
        main(["train", CONFIG, "--hosts", "2", "-o", str(tmp_path)])


def test_four_devices_match_one_device(tmp_path):
    arguments = ["train", TOY_CONFIG, "train.steps=4", "-o"]
    command = [sys.executable, "-m", "flowunc", *arguments, str(tmp_path / "four")]
    subprocess.run(command, check=True, capture_output=True, env=build_environment(4))
    main([*arguments, str(tmp_path / "one")])
    assert_same_weights(tmp_path / "four", tmp_path / "one", rtol=0, atol=1e-4)
