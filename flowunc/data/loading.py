"""Training batches from datasets, through Grain."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from flowunc.data.augmentation import Augmentation, augment_pair
from flowunc.data.datasets import Dataset, Item
from flowunc.data.frame_augmentation import FrameAugmentation, augment_frame
from flowunc.errors import InputError, require_library

type Settings = Augmentation | FrameAugmentation  # The augmentation config of either task.
_AUGMENTERS: dict[str, tuple[type[Settings], Callable[..., Item]]] = {
    "flow": (Augmentation, augment_pair),
    "normals": (FrameAugmentation, augment_frame),
}


class Loader:
    """An infinite iterable of shuffled, mixed and augmented batches, for `flowunc.train`.

    A batch depends only on the seed and the step, so a run resumes without reading earlier batches.
    For flow it contains `image1` and `image2` (N, H, W, 3) in 0..1, `flow` (N, H, W, 2) in pixels,
    `valid` (N, H, W), and `occluded` (N, H, W) if every pair has that label. For normals it
    contains `image`, `normals` (N, H, W, 3) and `valid`.

    Args:
        datasets: one dataset, or several of the same task to mix. Each is reshuffled every epoch.
        batch: the batch size, summed over all hosts.
        crop: the (height, width) of an example, in pixels.
        weights: each dataset's relative sampling weight. The default is its length.
        augmentation: one config for all datasets, or one per dataset: an `Augmentation` for flow,
            a `FrameAugmentation` for normals. The default is that class's defaults.
        seed: determines the order of the examples and their augmentation.
        threads: the number of batches that are built concurrently.

    Raises:
        InputError: if an argument is invalid, or `datasets` mixes tasks.
        MissingLibraryError: if Grain is not installed.
    """

    def __init__(
        self,
        datasets: Dataset | Sequence[Dataset],
        *,
        batch: int,
        crop: tuple[int, int],
        weights: Sequence[float] | None = None,
        augmentation: Settings | Sequence[Settings] | None = None,
        seed: int = 0,
        threads: int = 4,
    ) -> None:
        with require_library("grain", "loading batches from a dataset"):
            import grain

        datasets = [datasets] if isinstance(datasets, Dataset) else list(datasets)
        task = _get_common_task(datasets)
        config_class, augment_example = _AUGMENTERS[task]
        if not isinstance(augmentation, Sequence):
            augmentation = [augmentation or config_class()] * len(datasets)
        if not all(isinstance(config, config_class) for config in augmentation):
            raise InputError(
                f"`augmentation` for {task} takes `{config_class.__name__}`, got {augmentation}"
            )
        weights = [len(dataset) for dataset in datasets] if weights is None else list(weights)
        for name, values in (("weights", weights), ("augmentation", augmentation)):
            if len(values) != len(datasets):
                raise InputError(
                    f"`{name}` must have one entry for each of the {len(datasets)} dataset(s), "
                    f"got {len(values)}"
                )
        if not all(0 < weight < math.inf for weight in weights):
            raise InputError(f"`weights` must be positive and finite, got {weights}")
        if len(crop) != 2 or not all(isinstance(side, int) and side > 0 for side in crop):
            raise InputError(f"`crop` must be a positive (height, width) in pixels, got {crop}")
        if batch < 1 or seed < 0:
            raise InputError(
                f"`batch` must be at least 1 and `seed` at least 0, got batch={batch}, seed={seed}"
            )

        # Substituting zeros for a missing mask would train a model to predict no occlusion.
        has_occlusion = all(
            example.has_occlusion for dataset in datasets for example in dataset.examples
        )
        seeds = np.random.default_rng(seed).integers(2**31, size=(len(datasets), 2)).tolist()
        streams = [
            grain.MapDataset.source(dataset)
            .shuffle(shuffle_seed)
            .repeat()
            .map(dict if has_occlusion else _drop_occlusion)
            .random_map(
                functools.partial(augment_example, crop=crop, config=config), seed=augmentation_seed
            )
            for dataset, config, (shuffle_seed, augmentation_seed) in zip(
                datasets, augmentation, seeds, strict=True
            )
        ]
        self._examples, self._batch_size = grain.MapDataset.mix(streams, weights), batch
        self._read_options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=threads)
        self._datasets, self._seed = datasets, seed
        self._options: dict[str, Any] = {"batch": batch, "crop": crop, "weights": weights}
        self._options |= {"augmentation": augmentation, "threads": threads}

    @property
    def datasets(self) -> list[Dataset]:
        """The datasets that the loader mixes."""
        return list(self._datasets)

    @property
    def options(self) -> dict[str, Any]:
        """The constructor's keyword arguments, with the defaults filled in."""
        return self._options | {"seed": self._seed}

    def replace_datasets(self, datasets: Sequence[Dataset]) -> "Loader":
        """Returns a loader with the same options over as many other datasets."""
        return Loader(datasets, **self.options)

    def select_subset(self, select_indices: Callable[[int], Sequence[int]], seed: int) -> "Loader":
        """Returns a loader over `select_indices(len(dataset))` of each dataset.

        `seed` is added to this loader's seed.
        """
        subsets = [
            dataclasses.replace(
                dataset,
                examples=tuple(dataset.examples[index] for index in select_indices(len(dataset))),
            )
            for dataset in self._datasets
        ]
        return Loader(subsets, seed=self._seed + seed, **self._options)

    def iterate_from(self, step: int) -> Iterator[Item]:
        """Returns an iterator over the batches of `step`, `step + 1`, and so on.

        With several hosts, each reads only its shard, and the arrays span all their devices.
        """
        shards = self.iterate_host_shard(
            step, host_index=jax.process_index(), host_count=jax.process_count()
        )
        if jax.process_count() == 1:
            return shards
        sharding = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec("data"))
        return (jax.make_array_from_process_local_data(sharding, shard) for shard in shards)

    def iterate_host_shard(self, step: int, *, host_index: int, host_count: int) -> Iterator[Item]:
        """Yields one host's shard of each batch. The concatenated shards equal the full batch."""
        if self._batch_size % host_count or not 0 <= host_index < host_count:
            raise InputError(
                f"a batch of {self._batch_size} must be divisible by `host_count`, and "
                f"`host_index` must be in 0..{host_count - 1}, got host_index={host_index}, "
                f"host_count={host_count}"
            )
        all_shards = self._examples.batch(self._batch_size // host_count, drop_remainder=True)
        first_index = step * host_count + host_index
        local_shards = iter(all_shards[first_index::host_count].to_iter_dataset(self._read_options))
        with contextlib.closing(local_shards):
            yield from local_shards

    def __iter__(self) -> Iterator[Item]:
        return self.iterate_from(0)


def _get_common_task(datasets: Sequence[Dataset]) -> str:
    if not datasets or not all(isinstance(dataset, Dataset) and dataset for dataset in datasets):
        raise InputError(
            f"`datasets` must be non-empty results of `open_dataset`, got {datasets!r:.200}"
        )
    if len(tasks := {dataset.task for dataset in datasets}) > 1:
        raise InputError(f"`datasets` must all have the same task, got {sorted(tasks)}")
    return datasets[0].task


def _drop_occlusion(item: Item) -> Item:
    return {key: value for key, value in item.items() if key != "occluded"}
