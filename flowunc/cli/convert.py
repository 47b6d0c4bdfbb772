"""The commands that convert file formats: `convert` for checkpoints, `prepare` for datasets."""

from pathlib import Path
from typing import Annotated, Any, Literal

from flowunc.cli.options import OUTPUT_FLAG, OutputOption
from flowunc.cli.output_directory import choose_default_directory, open_output_directory
from flowunc.errors import InputError


def run_convert(
    checkpoint: str,
    /,
    output: OutputOption = None,
    iterations: int | None = None,
    padding: Literal["sintel", "kitti"] | None = None,
    overwrite: bool = False,
) -> None:
    """Convert a checkpoint of RAFT, GMA, SEA-RAFT or Bae et al. to a flowunc model.

    Example: flowunc convert raft-things.pth -o raft

    Args:
        checkpoint: the authors' or torchvision's file, or a hub name such as owner/name.
        output: the model's directory, which `flowunc.load` and `--model` accept. By default, a new
            one under out/.
        iterations: the saved model's number of update iterations. By default 12, or 4 for SEA-RAFT.
        padding: pad on both sides as for Sintel (the default), or at the bottom as for KITTI.
        overwrite: replace a previous run's results in the output directory.
    """
    import jax

    from flowunc.models import BaeNet
    from flowunc.models.raft import RAFTBase
    from flowunc.storage import model_file
    from flowunc.storage.resolver import open_model

    output = output or choose_default_directory("converted")
    with open_output_directory(output, overwrite=overwrite, inputs=[checkpoint]) as directory:
        module, variables = open_model(checkpoint)
        if not isinstance(module, RAFTBase | BaeNet):
            raise InputError(f"{checkpoint}: is already a flowunc model, and needs no converting")
        overrides: dict[str, Any] = {"iterations": iterations, "padding": padding}
        overrides = {name: value for name, value in overrides.items() if value is not None}
        if overrides and isinstance(module, BaeNet):
            raise InputError(
                f"{checkpoint}: predicts normals, so it has no {' or '.join(overrides)}"
            )
        module = module.clone(**overrides)
        model_file.write_model(directory / model_file.MODEL_FILENAME, module, variables)
    parameter_count = sum(array.size for array in jax.tree.leaves(variables["params"]))
    details = f", {module.iterations} iterations" if isinstance(module, RAFTBase) else ""
    print(f"{type(module).__name__}: {parameter_count:,} parameters{details}\nSaved in {output}")


def run_prepare(
    data: Path,
    /,
    output: Annotated[Path, OUTPUT_FLAG],
    split: Literal["train", "validation", "test"] | None = None,
    subset: Literal["clean", "final"] | None = None,
    kind: str | None = None,
    overwrite: bool = False,
) -> None:
    """Copy a dataset into ArrayRecord shards, in the format of tensorflow-datasets.

    Every command that accepts a dataset directory also accepts a prepared one.

    Example: flowunc prepare MPI-Sintel -o prepared/sintel

    Args:
        data: a published dataset's directory, or a directory of custom pairs or RGB-D frames.
        output: the directory for the shards.
        split: include only this split. By default, all.
        subset: include only this render pass of Sintel or FlyingThings3D. By default, both.
        kind: the directory layout, such as sintel, pairs, nyuv2 or rgbd. By default it is detected.
        overwrite: replace a previous run's results in the output directory.
    """
    from flowunc.data.datasets import open_dataset, write_prepared

    dataset = open_dataset(data, split=split, subset=subset, kind=kind)
    with open_output_directory(output, overwrite=overwrite, inputs=[data]) as directory:
        write_prepared(dataset, directory, progress=True)
    example_count = len(dataset)
    print(
        f"Wrote {example_count} {dataset.unit}{'s' * (example_count > 1)} of {dataset.name} "
        f"to {output}"
    )
