"""Commands that are killed or run out of disk space. tests/training covers killing `train`."""

import contextlib
import resource
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import flowunc
from flowunc.cli.main import main
from flowunc.data import datasets
from flowunc.storage.module_spec import KINDS
from flowunc.training.run_directory import open_run

TOYS_PATH = str(Path(__file__).with_name("toys.py"))
CONFIG_PATH = str(Path(__file__).parent.parent / "training/toy_config.py")
toys = runpy.run_path(TOYS_PATH)
snapshot_directory = toys["snapshot_directory"]
# Each command, and a file that it writes after its first output file.
COMMANDS = {
    "flow": ("flow clip.mp4 --model global_shift -o out/results", "000002.npz"),
    "adapt": ("adapt global_shift clip.mp4 -o out/results", "adaptation.json"),
    "prepare": ("prepare pairs -o out/results", "flowunc_pairs.json"),
}


@pytest.fixture(autouse=True)
def _write_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(KINDS, "global_shift", toys["GlobalShift"])
    toys["save_global_shift"]("global_shift")
    toys["write_clip"]("clip.mp4")
    toys["write_pairs"]("pairs")


@contextlib.contextmanager
def limit_file_size(max_bytes):
    """Limit every file to `max_bytes`, and disable writes to the shared compilation cache."""
    option_name = "jax_persistent_cache_min_compile_time_secs"
    previous_limits, previous_seconds = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        getattr(jax.config, option_name),
    )
    jax.config.update(option_name, 1e9)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)
        jax.config.update(option_name, previous_seconds)


def test_killed_flow_command_keeps_finished_pairs_and_next_run_continues(capsys):
    command, trigger_file = COMMANDS["flow"]
    process = subprocess.run([sys.executable, TOYS_PATH, "SIGKILL", trigger_file, *command.split()])
    assert process.returncode == -signal.SIGKILL
    assert sorted(path.stem for path in Path("out/results/flow").iterdir()) == ["000000", "000001"]
    assert Path("out/results/INCOMPLETE.txt").exists()
    main(command.split())
    assert "Resuming after 2 pairs" in capsys.readouterr().err
    assert [path.name for path in Path("out").iterdir()] == ["results"]
    main(command.replace("out/results", "uninterrupted").split())
    assert snapshot_directory("out/results") == snapshot_directory("uninterrupted")


@pytest.mark.parametrize("name", ["adapt", "prepare"])
def test_killed_command_leaves_no_results_and_next_run_cleans_up(name):
    command, trigger_file = COMMANDS[name]
    process = subprocess.run([sys.executable, TOYS_PATH, "SIGKILL", trigger_file, *command.split()])
    assert process.returncode == -signal.SIGKILL
    assert [path.name for path in Path("out").iterdir()] == [".partial-results"]
    main(command.split())
    assert [path.name for path in Path("out").iterdir()] == ["results"]
    assert len(list(Path("out/results").rglob(trigger_file))) == 1


@pytest.mark.parametrize(
    ("name", "options", "max_bytes"),
    [
        ("flow", "", 20_000),
        ("flow", "--format none", 2000),  # Only the video.
        ("adapt", "", 200),
        ("prepare", "", 20_000),  # A shard, which ArrayRecord writes.
    ],
)
def test_command_reports_full_disk_and_preserves_previous_results(name, options, max_bytes):
    command = f"{COMMANDS[name][0]} {options} --overwrite".split()
    main(command)
    before = snapshot_directory("out")
    with (
        pytest.raises(SystemExit, match="results: file too large; free some"),
        limit_file_size(max_bytes),
    ):
        main(command)
    assert snapshot_directory("out") == before


def test_flow_command_continues_after_full_disk_while_encoding_the_video():
    for index in range(3):
        toys["write_image"](f"frames/{index}.png", toys["make_frame"](index))
    Path("frames/3.png").touch()
    command = ["flow", "frames", "--model", "global_shift", "-o"]
    with pytest.raises(SystemExit, match="the file is empty"):
        main([*command, "results"])
    Path("frames/3.png").unlink()
    with pytest.raises(SystemExit, match=r"file too large; .* kept 2 pairs"), limit_file_size(2000):
        main([*command, "results"])
    main([*command, "results"])
    main([*command, "uninterrupted"])
    assert snapshot_directory("results") == snapshot_directory("uninterrupted")


def test_command_reports_sigterm_and_preserves_previous_results():
    command, trigger_file = COMMANDS["prepare"]
    main(command.split())
    before = snapshot_directory("out")
    script = [sys.executable, TOYS_PATH, "SIGTERM", trigger_file, *command.split(), "--overwrite"]
    process = subprocess.run(script, capture_output=True, text=True)
    assert process.returncode == 143
    assert "the same command starts over" in process.stderr
    assert snapshot_directory("out") == before


def test_command_exits_on_signal_during_garbage_collection(monkeypatch):
    class SignalOnDelete:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    def signal_then_write(*arguments, **options):
        SignalOnDelete()
        datasets.prepared.write_prepared(*arguments, **options)

    monkeypatch.setattr(datasets, "write_prepared", signal_then_write)
    with pytest.raises(SystemExit, match="143"):
        main(COMMANDS["prepare"][0].split())
    assert not snapshot_directory("out")
    assert sys.getprofile() is None


def test_train_resumes_to_same_weights_after_full_disk():
    def run_training(step_count, directory):
        main(["train", CONFIG_PATH, f"train.steps={step_count}", "-o", directory])
        return flowunc.load(directory, module=runpy.run_path(CONFIG_PATH)["Toy"]()).variables

    run_training(2, "run")
    for max_bytes in (100, 1000):  # Too small for run.json, then for a checkpoint.
        with pytest.raises(SystemExit, match="resumes from step 2"), limit_file_size(max_bytes):
            run_training(4, "run")
    Path("run").rename("moved")  # Isolate it from threads that the failed save left running.
    jax.tree.map(
        np.testing.assert_array_equal, run_training(4, "moved"), run_training(4, "uninterrupted")
    )
    assert {path.name for path in Path("moved/checkpoints").iterdir()} == {"2", "4"}


def test_run_raises_if_logs_cannot_be_written():
    def write_logs():
        with open_run("run", {"module": {}, "config": {}}) as run:
            for step in range(1000):
                run.log_metrics(step, "train", {"loss": 1.0})

    with pytest.raises(OSError, match="the same command starts over"), limit_file_size(1000):
        write_logs()
