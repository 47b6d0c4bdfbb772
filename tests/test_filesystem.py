from pathlib import Path

import pytest

from flowunc.errors import InputError
from flowunc.filesystem import index_directory_tree, index_files_by_stem

pytestmark = pytest.mark.quick


def test_index_files_by_stem_keeps_order_and_skips_hidden_files_and_other_suffixes():
    paths = [Path(name) for name in ("b.FLO", ".c.flo", "a.txt", "a.flo")]
    index = index_files_by_stem(paths, [".flo"])
    assert list(index.items()) == [("b", paths[0]), ("a", paths[3])]


def test_index_files_by_stem_rejects_duplicate_keys():
    paths = [Path("a_1.flo"), Path("a_2.npy")]
    with pytest.raises(InputError, match=r"a_2\.npy and a_1\.flo have the same name 'a'"):
        index_files_by_stem(paths, [".flo", ".npy"], get_stem=lambda path: path.stem[0])


def test_index_directory_tree_uses_relative_paths_and_skips_hidden_directories(tmp_path):
    for name in ("a.flo", "scene/a.flo", ".cache/b.flo"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    expected = {"a": tmp_path / "a.flo", "scene/a": tmp_path / "scene/a.flo"}
    assert index_directory_tree(tmp_path, [".flo"]) == expected
    with pytest.raises(InputError, match=r"contains no file with a suffix in \.npy"):
        index_directory_tree(tmp_path, [".npy"])
    with pytest.raises(InputError, match="missing: no such directory"):
        index_directory_tree(tmp_path / "missing", [".flo"])
