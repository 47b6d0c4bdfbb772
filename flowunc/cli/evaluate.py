"""The commands that write a report: `evaluate` for models, `score` for prediction files."""

from pathlib import Path
from typing import Literal

from flowunc.cli.options import Axes, OutputOption
from flowunc.cli.output_directory import choose_default_directory, open_output_directory


def run_evaluate(
    models: list[str],
    /,
    data: list[Path],
    output: OutputOption = None,
    split: str | None = None,
    subset: str | None = None,
    overwrite: bool = False,
) -> None:
    """Measure the accuracy, ranking and calibration of models on labelled pairs or frames.

    Prints a table, and writes report.json and report.html.

    Example: flowunc evaluate flow --data Sintel KITTI-2015

    Args:
        models: shipped models' names, run directories or model files. The first is the baseline.
        data: datasets in their published layouts, or directories that contain image1/, image2/ and
            flow/, or for normals rgb/, depth/ and intrinsics.txt.
        output: the directory for the report. By default, a new one under out/.
        split: use only "train", "validation" or "test", for datasets that have several splits.
        subset: use only "clean" or only "final", for Sintel and FlyingThings3D.
        overwrite: replace a previous run's results in the output directory.
    """
    from flowunc.data.datasets import open_dataset

    datasets = [open_dataset(path, split=split, subset=subset) for path in data]
    output = output or choose_default_directory("evaluation")
    with open_output_directory(output, overwrite=overwrite, inputs=[*models, *data]) as directory:
        from flowunc.report import evaluation

        report = evaluation.evaluate(models, datasets)
        report.save(directory)
    print(f"{report}\nWrote report.json and report.html to {output}")


def run_score(
    directories: list[Path],
    /,
    truth: Path,
    uncertainty: tuple[Path, ...] = (),
    output: OutputOption = None,
    confidence: bool = False,
    partial: bool = False,
    task: Literal["flow", "normals"] | None = None,
    axes: tuple[Axes, ...] = ("flowunc",),
    truth_axes: Axes = "flowunc",
    overwrite: bool = False,
) -> None:
    """Score directories of flow or normals, and of uncertainty, written by any tool.

    Files are matched by relative path, without suffix. Prints a table, and writes report.json and
    report.html.

    Example: flowunc score out/clip/flow --uncertainty out/clip/uncertainty --truth truth

    Args:
        directories: predicted flow (.flo, KITTI .png, .pfm, .flo5, .npy, .npz) or normals (.png,
            .npy, .npz). The first directory is the baseline.
        truth: the directory of ground-truth flow or normals, in the same formats.
        uncertainty: one directory of .npy, .npz, .pfm or .png maps per prediction directory.
            Larger values mean higher uncertainty.
        output: the directory for the report. By default, a new one under out/.
        confidence: larger values in the maps mean lower uncertainty.
        partial: score the files present in all directories, instead of failing on a mismatch.
        task: the type of the files. By default it is detected from the first ground-truth file.
        axes: the axis convention of the predicted normals, for all directories or one for each.
        truth_axes: the axis convention of the ground-truth normals.
        overwrite: replace a previous run's results in the output directory.
    """
    output = output or choose_default_directory("score")
    inputs = [*directories, *uncertainty, truth]
    with open_output_directory(output, overwrite=overwrite, inputs=inputs) as directory:
        from flowunc.report import predictions

        report = predictions.score(
            directories,
            uncertainty,
            truth=truth,
            confidence=confidence,
            partial=partial,
            task=task,
            axes=axes,
            truth_axes=truth_axes,
        )
        report.save(directory)
    print(f"{report}\nWrote report.json and report.html to {output}")
