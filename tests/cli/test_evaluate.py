import json
from pathlib import Path

import numpy as np
import pytest

import flowunc
from flowunc.cli.main import main
from flowunc.data.formats import write_flow
from flowunc.data.images import write_image


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def pairs_directory(tmp_path, view):
    for name, (dx, dy) in {"near": (2, 1), "far": (-5, 3)}.items():
        write_image(tmp_path / f"pairs/image1/{name}.png", view())
        write_image(tmp_path / f"pairs/image2/{name}.png", view(dx, dy))
        write_flow(tmp_path / f"pairs/flow/{name}.flo", np.full((100, 120, 2), (dx, dy)))
    return tmp_path / "pairs"


def test_evaluate_reports_model_error(pairs_directory, tmp_path, model, view, capsys):
    model.save(model_path := tmp_path / "copy.safetensors")
    main(
        [
            "evaluate",
            "flow",
            str(model_path),
            "--data",
            str(pairs_directory),
            "-o",
            str(tmp_path / "out"),
        ]
    )
    first, second = json.loads((tmp_path / "out/report.json").read_text())["results"]
    error = np.linalg.norm(model(view(), view(2, 1)).mean - np.array([2, 1]), axis=-1).mean()
    assert first["images"]["name"] == ["far", "near"]
    assert first["images"]["epe_per_image"][1] == pytest.approx(error, abs=1e-5)
    assert second["minus_first"]["nll_per_image"] == {"value": 0, "low": 0, "high": 0}
    assert "pairs: 2 images" in capsys.readouterr().out
    assert "Expected / actual" in (tmp_path / "out/report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("name", "directory_name", "message"),
    [("flwo", "pairs", "flwo: no such"), ("flow", "x", "x: no such")],
)
@pytest.mark.quick
def test_evaluate_missing_input_exits_without_output(
    pairs_directory, tmp_path, name, directory_name, message
):
    with pytest.raises(SystemExit, match=message):
        main(
            [
                "evaluate",
                name,
                "--data",
                str(tmp_path / directory_name),
                "-o",
                str(tmp_path / "out"),
            ]
        )
    assert list(tmp_path.iterdir()) == [pairs_directory]


def read_results(directory):
    return json.loads(Path(directory, "report.json").read_text())["results"]


def test_score_of_flow_output_matches_evaluate(view, model):
    example = {"image1": view(), "image2": view(4, -2), "flow": np.full((100, 120, 2), (4, -2))}
    write_image("clip/1.png", example["image1"])
    write_image("clip/2.png", example["image2"])
    write_flow("truth/1.flo", example["flow"])
    main(["flow", "clip"])
    main(["score", "out/clip/flow", "--uncertainty", "out/clip/uncertainty", "--truth", "truth"])
    expected = flowunc.evaluate(model, example).scores[0].estimates
    scores = read_results("out/score")[0]["scores"]
    for key in "epe_per_image", "ause_per_image", "coverage_90_per_image":
        assert scores[key]["value"] == pytest.approx(expected[key].value, abs=2e-3)


@pytest.mark.quick
def test_score_compares_directories_and_preserves_previous_results(capsys):
    for directory, value in {"truth": 0, "baseline": 3, "other": 5}.items():
        write_flow(f"{directory}/a.flo", np.full((8, 8, 2), (value, 0)))
    command = ["score", "baseline", "other", "--truth", "truth", "-o", "report"]
    main(command)
    assert read_results("report")[1]["minus_first"]["epe_pooled"]["value"] == 2
    assert "5.000" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="--overwrite"):
        main(command)
    with pytest.raises(SystemExit, match="2 flow and 1 uncertainty"):
        main([*command, "--overwrite", "--uncertainty", "baseline"])
    assert len(read_results("report")) == 2
