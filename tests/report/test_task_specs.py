"""Reports on surface normals. test_evaluation.py covers optical flow."""

import json

import numpy as np
import pytest

import flowunc
from flowunc.cli.main import main
from flowunc.data.normal_maps import write_normals
from flowunc.distributions import AngularVonMF, Laplace
from flowunc.metrics import angular_error

SIZE = 20, 30


def normalize_vectors(vectors):
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype(np.float32)


@pytest.fixture(scope="module")
def frames():
    """Each example encodes its index in its image, and stores its prediction."""
    random, frames = np.random.default_rng(0), []
    for index in range(3):
        target = normalize_vectors(random.normal(size=(*SIZE, 3)) + np.array([0, 0, 3]))
        kappa = random.uniform(2, 30, SIZE).astype(np.float32) / (index + 1)
        mean = normalize_vectors(target + random.normal(size=(*SIZE, 3)) / kappa[..., None])
        valid = random.random(SIZE) < 0.3 * (index + 1)
        example = {"image": np.full((*SIZE, 3), index, np.uint8), "normals": target, "valid": valid}
        frames.append(example | {"name": str(index), "prediction": AngularVonMF(mean, kappa)})
    return frames


@pytest.fixture(scope="module")
def report(frames):
    models = {
        "vonmf": lambda image: frames[image[0, 0, 0]]["prediction"],
        "constant": lambda _: np.broadcast_to([0, 0, 1], (*SIZE, 3)),
    }
    return flowunc.evaluate(models, frames)


def get_errors_and_kappas(frame):
    prediction, valid = frame["prediction"], frame["valid"]
    cosine = (prediction.mean.astype(float) * frame["normals"]).sum(-1)
    return np.degrees(np.arccos(cosine.clip(-1, 1)))[valid], prediction.kappa[valid]


def compute_reference_areas(error, kappa):
    metrics = {
        "mean": np.mean,
        "rmse": lambda errors: np.sqrt(np.mean(errors**2)),
        "11_25": lambda errors: 1 - np.mean(errors < 11.25),
    }
    retained_counts, areas = -(-np.arange(1, 101) * len(error) // 100), {}
    for name, metric in metrics.items():
        curve, oracle = (
            np.mean([metric(error[np.argsort(key)][:count]) for count in retained_counts])
            for key in (-kappa, error)
        )
        areas |= {f"ausc_{name}": curve, f"ause_{name}": curve - oracle}
    return areas


def test_normals_scores_match_numpy_reference(report, frames):
    per_image = list(map(get_errors_and_kappas, frames))
    error, kappa = map(np.concatenate, zip(*per_image, strict=True))
    theta = np.radians(error)
    probability = 1 - np.exp(-kappa * theta) * (np.cos(theta) + kappa * np.sin(theta))
    coverage_masks = np.split(
        probability / (1 + np.exp(-kappa * np.pi)) <= 0.9,
        np.cumsum([len(errors) for errors, _ in per_image]),
    )
    thresholds = {"5": 5, "7_5": 7.5, "11_25": 11.25, "22_5": 22.5, "30": 30}
    pooled = {"mean_error": error.mean(), "median_error": np.median(error)}
    pooled |= {"rmse": np.sqrt(np.mean(error**2)), **compute_reference_areas(error, kappa)}
    pooled |= {
        f"under_{name}": np.mean(error < threshold) for name, threshold in thresholds.items()
    }
    rows = [compute_reference_areas(*pair) | {"mean_error": pair[0].mean()} for pair in per_image]
    expected = {f"{key}_pooled": value for key, value in pooled.items()}
    expected |= {f"{key}_per_image": np.mean([row[key] for row in rows]) for key in rows[0]}
    expected["ause_per_image"] = np.mean([row["ause_mean"] / row["mean_error"] for row in rows])
    expected["coverage_90_per_image"] = np.mean([mask.mean() for mask in coverage_masks[:3]])
    actual = {key: report.scores[0].estimates[key].value for key in expected}
    assert actual == pytest.approx(expected, rel=2e-3)


def test_normals_rmse_takes_root_in_intervals_differences_and_json(report, frames):
    vonmf, constant = (scores.estimates["rmse_pooled"] for scores in report.scores)
    per_image = [np.sqrt(np.mean(get_errors_and_kappas(frame)[0] ** 2)) for frame in frames]
    assert (vonmf.low, vonmf.high) == pytest.approx((min(per_image), max(per_image)), rel=1e-4)
    first, second = report.to_dict()["results"]
    assert first["images"]["rmse_pooled"] == pytest.approx(per_image, rel=1e-4)
    assert second["minus_first"]["rmse_pooled"]["value"] == pytest.approx(
        constant.value - vonmf.value
    )
    assert "ausc_mean_pooled" not in second["scores"]
    assert "AUSC, RMSE (deg)" in report.to_html()


def test_angular_error_resolves_small_angles_and_is_nan_for_zero_vector():
    normals = np.float32([[1e-5, 0, 1], [0, 0, -2], [0, 0, 0], [np.inf, 0, 1]])
    error = angular_error(normals, np.float32([[0, 0, 1]] * 4))
    np.testing.assert_allclose(error, [np.degrees(1e-5), 180, np.nan, np.nan], rtol=1e-4)


def test_evaluate_rejects_invalid_normals_input(frames, model):
    with pytest.raises(flowunc.InputError, match="on 0: some labelled pixels have no finite"):
        flowunc.evaluate(lambda _: np.zeros((*SIZE, 3)), frames)
    with pytest.raises(flowunc.InputError, match="predicts flow, but a normals model is required"):
        flowunc.evaluate(model, frames)
    with pytest.raises(flowunc.InputError, match="has no normals"):
        flowunc.evaluate(model, [{"image": frames[0]["image"]}])
    euclidean = Laplace(*np.ones((2, *SIZE, 3), np.float32))
    with pytest.raises(flowunc.InputError, match="a Laplace has no errors in degrees"):
        flowunc.evaluate(lambda _: euclidean, frames)


def test_score_matches_evaluate_and_warns_of_flipped_axes(frames, report, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kappa").mkdir()
    for frame in frames:
        name, prediction = frame["name"], frame["prediction"]
        write_normals(f"truth/{name}.png", frame["normals"], frame["valid"], axes="opencv")
        write_normals(f"predicted/{name}.npy", prediction.mean, axes="opengl")
        np.save(f"kappa/{name}.npy", prediction.kappa)
    command = (
        "score predicted predicted --uncertainty kappa kappa --confidence --truth truth -o out"
    )
    with pytest.raises(SystemExit, match="seen from behind"):
        main(command.split())
    main(f"{command} --truth-axes opencv --axes opengl flowunc".split())
    matching, mismatched = json.loads((tmp_path / "out/report.json").read_text())["results"]
    for key in "mean_error_pooled", "ause_rmse_pooled", "ausc_11_25_per_image":
        expected = report.scores[0].estimates[key].value
        assert matching["scores"][key]["value"] == pytest.approx(expected, rel=5e-3)
    assert not matching["notes"]
    assert "sign of x is mostly opposite" in mismatched["notes"][0]
