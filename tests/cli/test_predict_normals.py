import json
from fractions import Fraction
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest
from PIL import Image

import flowunc
from flowunc.cli.main import main
from flowunc.data.images import read_image, write_image
from flowunc.data.normal_maps import read_normals, write_normals
from flowunc.data.video import open_video, video_writer
from flowunc.distributions import AngularVonMF, Direction
from flowunc.distributions.spherical import normalize_vectors
from flowunc.storage.module_spec import KINDS


class Shading(nn.Module):
    """Computes a normal and a concentration from each pixel's colour."""

    is_point: bool = False

    @nn.compact
    def __call__(self, image, train=False):
        mean = normalize_vectors(image + self.param("offset", nn.initializers.zeros, 3))
        return Direction(mean) if self.is_point else AngularVonMF(mean, 10 + 90 * image[..., 0])


def build_shading_model(**fields):
    return flowunc.Model(Shading(**fields), {"params": {"offset": np.float32([-0.5, -0.5, 0.5])}})


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch, view):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(KINDS, "shading", Shading)
    build_shading_model().save("tiny.safetensors")
    write_image("photos/a.png", view())
    write_image("photos/b.png", view(height=300, width=250))  # More than one block of pixels.


def run_normals_command(arguments, model="tiny.safetensors"):
    main(["normals", *arguments.split(), "--model", model, "-o", "out"])
    return sorted(path.as_posix()[4:] for path in Path("out").rglob("[!.]*.*"))


def test_normals_command_matches_the_library_on_mixed_sizes():
    assert run_normals_command("photos --axes opencv") == [
        *("normals/a.png", "normals/b.png", "pictures/a.jpg", "pictures/b.jpg"),
        *("uncertainty/a.npz", "uncertainty/b.npz"),
    ]
    prediction = build_shading_model()(read_image("photos/b.png"))
    normals = read_normals("out/normals/b.png", axes="opencv")[0]
    np.testing.assert_allclose(normals, prediction.mean, atol=1e-4)
    with np.load("out/uncertainty/b.npz") as uncertainty:
        np.testing.assert_allclose(
            uncertainty["expected_error"], prediction.expected_error, rtol=1e-3
        )
        np.testing.assert_allclose(uncertainty["radius_90"], prediction.radius(0.9), rtol=1e-3)


def test_normals_command_applies_exif_orientation(view):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(view(height=120, width=100)).save("IMG.JPG", exif=exif)
    assert run_normals_command("IMG.JPG --format npy") == [
        "normals/IMG.npy",
        "picture.png",
        "uncertainty/IMG.npz",
    ]
    assert np.load("out/normals/IMG.npy").shape == (100, 120, 3)


def test_normals_command_writes_a_video_for_a_video(view):
    with video_writer(Path("clip.mp4"), Fraction(5)) as append_frame:
        for shift in range(4):
            append_frame(view(shift))
    assert run_normals_command("clip.mp4 --max-frames 3 --format none") == ["video.mp4"]
    video = open_video(Path("out/video.mp4"))
    assert (video.rate, len(list(video))) == (5, 3)


def test_normals_command_writes_the_dispersion_of_an_ensemble():
    member = build_shading_model(is_point=True)
    other = flowunc.Model(member.module, {"params": {"offset": np.float32([-0.3, -0.5, 0.5])}})
    (ensemble := flowunc.ensemble([member, other])).save("ensemble.safetensors")
    run_normals_command("photos/a.png", "ensemble.safetensors")
    image = read_image("photos/a.png")
    target_normals = other(image).mean
    half_angle = member(image).distance(target_normals) / 2
    with np.load("out/uncertainty/a.npz") as uncertainty:
        np.testing.assert_allclose(uncertainty["expected_error"], half_angle, rtol=2e-3)
    [scores] = flowunc.evaluate(ensemble, [{"image": image, "normals": target_normals}]).scores
    assert scores.estimates["expected_over_actual"].value == pytest.approx(1, abs=1e-3)


@pytest.mark.quick
def test_normals_command_writes_no_uncertainty_for_a_point_model():
    build_shading_model(is_point=True).save("point.safetensors")
    files = run_normals_command("photos/a.png photos/b.png --max-frames 1", "point.safetensors")
    assert files == ["normals/a.png", "picture.png"]


@pytest.mark.parametrize(
    ("arguments", "model", "message"),
    [
        ("photos", "flow", "predicts flow"),
        ("photos/a.png photos/c.png", "tiny.safetensors", "c.png: no such file"),
        ("photos/a.png A.jpg", "tiny.safetensors", "have the same output name"),
        ("photos A.jpg", "tiny.safetensors", "must be the only input"),
        ("A.jpg photos/b.png", "tiny.safetensors", "A.jpg: truncated"),
        ("IMG.HEIC", "tiny.safetensors", "export the photograph as JPEG"),
        ("photos --field-of-view 70", "tiny.safetensors", "no field 'field_of_view'"),
        ("photos --max-frames 0", "tiny.safetensors", "at least 1"),
    ],
)
def test_normals_command_rejects_invalid_input_and_writes_nothing(arguments, model, message):
    Path("A.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(SystemExit, match=message):
        run_normals_command(arguments, model)
    assert not Path("out").exists()


def test_calibrate_command_corrects_the_coverage_of_normals(view, capsys):
    sample_normals = jax.jit(
        lambda p, seed: p.replace(kappa=p.kappa / 2).sample(jax.random.key(seed))
    )
    for index, split in enumerate(["train", "train", "test"]):
        write_image(f"dataset/{split}/rgb/{index}.png", image := view(40 * index))
        write_normals(
            f"dataset/{split}/normals/{index}.npy",
            sample_normals(build_shading_model()(image), index),
        )
    data = "--data", "dataset", "--split"
    main(["calibrate", "tiny.safetensors", *data, "train", "-o", "fitted"])
    assert "Over 2 frames" in capsys.readouterr().out
    main(["evaluate", "tiny.safetensors", "fitted", *data, "test", "-o", "out"])
    before, after = (
        x["scores"] for x in json.loads(Path("out/report.json").read_text())["results"]
    )
    assert before["coverage_90_per_image"]["value"] < 0.62
    assert after["coverage_90_per_image"]["value"] == pytest.approx(0.9, abs=0.02)
    assert after["coverage_50_per_image"]["value"] == pytest.approx(0.5, abs=0.03)
    assert after["mean_error_pooled"] == before["mean_error_pooled"]


def test_finetune_normals_fits_normals_from_sensor_depth(view):
    write_image("dataset/rgb/0.png", view(height=24, width=32))
    Path("dataset/depth").mkdir()
    np.save("dataset/depth/0.npy", np.ones((24, 32)))
    Path("dataset/intrinsics.txt").write_text("30 30 16 12")
    overrides = "data=dataset start_from=tiny.safetensors crop=24,32 batch=1 train.steps=8 -o run"
    with pytest.raises(SystemExit, match="use the config finetune_normals"):
        main(["train", "finetune", *overrides.split()])
    optimizer_overrides = "trainable=", "learning_rate=0.05", "warmup_steps=1", "decay_steps=2"
    main(["train", "finetune_normals", *optimizer_overrides, *overrides.split()])
    before, after = (
        x(view(height=24, width=32)).distance(np.float32([0, 0, 1])).mean()
        for x in (build_shading_model(), flowunc.load("run"))
    )
    assert after < 0.9 * before
