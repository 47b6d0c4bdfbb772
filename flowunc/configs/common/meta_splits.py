"""The labelled sets S_m and the test sets S_t of Min et al. (2023), as in the authors' code."""

import dataclasses

from flowunc.data.datasets import Dataset
from flowunc.errors import InputError

_DATASET_SIZES = {"kitti2015": 200, "sintel": 1041}
_EXCLUDED_INDICES = {("kitti2015", 20): 104}  # In neither set.
# For each (dataset, label count), the indices of splits 1, 2 and 3.
_LABELLED_INDICES = {
    ("kitti2015", 5): ("0 50 100 150 199", "30 70 120 160 190", "20 60 110 130 170"),
    ("kitti2015", 10): (
        "0 20 40 60 80 100 120 140 160 180",
        "10 30 50 70 90 110 130 150 170 190",
        "5 25 45 65 85 105 125 145 165 175",
    ),
    ("kitti2015", 20): (
        "5 15 25 35 45 55 65 75 85 95 105 115 125 135 145 155 165 175 185 195",
        "4 16 28 43 56 62 71 76 78 84 99 108 128 137 140 146 147 150 176 193",
        "30 46 47 58 63 87 90 110 120 121 126 143 149 153 160 164 177 183 189 198",
    ),
    ("kitti2015", 100): (
        """0 1 4 5 7 11 14 15 16 20 21 24 25 26 27 29 30 34 36 42 45 46 47 48 49 53 55 56 57 58 59
        63 65 68 69 71 72 74 77 80 81 83 87 89 90 97 100 101 102 104 105 106 107 110 111 112 114
        115 116 118 120 121 126 128 129 133 137 142 143 149 151 152 153 154 156 157 158 160 161
        164 166 167 168 171 172 176 177 179 182 183 189 190 191 193 194 195 196 197 198 199""",
        """0 2 4 6 7 10 11 14 15 17 20 21 25 26 27 28 29 30 33 35 36 38 40 41 42 43 44 48 49 52 56
        62 63 65 66 71 72 74 78 82 83 90 91 93 94 95 96 97 99 100 104 106 108 109 112 113 114 115
        119 120 121 123 126 127 128 130 133 135 138 144 145 149 152 153 155 157 158 163 164 165
        167 168 170 171 173 174 175 178 179 180 181 186 188 189 190 195 196 197 198 199""",
        """0 2 3 5 8 11 12 13 14 16 19 23 29 32 35 36 37 38 40 41 43 44 48 49 50 51 52 53 54 60 62
        63 64 68 70 71 74 77 78 79 82 84 86 87 90 92 94 96 97 98 99 104 105 106 107 108 111 113
        115 117 122 124 125 127 128 129 130 134 136 137 138 140 141 144 145 147 148 152 158 161
        162 163 164 169 171 173 175 176 178 179 181 183 185 186 187 193 194 195 197 198""",
    ),
    ("sintel", 20): (
        "13 20 32 127 302 306 366 392 408 463 507 611 658 687 704 730 942 952 994 1029",
        "10 32 65 68 109 119 156 234 327 390 406 409 451 469 559 763 793 946 984 1005",
        "51 57 65 125 143 238 318 351 396 505 540 602 750 795 803 869 886 891 948 984",
    ),
}


def split_meta_dataset(
    dataset: Dataset, label_count: int = 20, split: int = 1
) -> tuple[Dataset, Dataset]:
    """Returns (S_m, S_t) from all of KITTI 2015, or from all of one Sintel pass.

    Raises:
        InputError: the paper has no such split, or `dataset` is incomplete.
    """
    key = dataset.kind, label_count
    if key not in _LABELLED_INDICES or split not in (1, 2, 3):
        available = ", ".join(f"{count} of {name}" for name, count in _LABELLED_INDICES)
        raise InputError(
            f"`split` must be 1, 2 or 3 and `labels` one of {available}, got split={split} and "
            f"labels={label_count} of {dataset.kind}"
        )
    if len(dataset) != (size := _DATASET_SIZES[dataset.kind]):
        raise InputError(f"`data` must hold all {size} pairs of {dataset.kind}, got {len(dataset)}")
    labelled_indices = sorted(map(int, _LABELLED_INDICES[key][split - 1].split()))
    test_indices = sorted(set(range(size)) - {*labelled_indices, _EXCLUDED_INDICES.get(key)})

    def select_examples(indices: list[int]) -> Dataset:
        return dataclasses.replace(dataset, examples=tuple(dataset.examples[i] for i in indices))

    return select_examples(labelled_indices), select_examples(test_indices)
