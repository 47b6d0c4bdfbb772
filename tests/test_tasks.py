import pytest

from flowunc import InputError, tasks

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("input_names", "expected"),
    [
        (["photograph"], tasks.NORMALS),
        (["left", "right"], tasks.FLOW),
        (["image1", "image2", "flow"], tasks.ASSESSMENT),
        (["image1", "image2", "image3"], None),
        ([], None),
    ],
)
def test_get_task_follows_the_input_names(input_names, expected):
    assert tasks.get_task(input_names) is expected


def test_get_example_task_prefers_flow_and_names_missing_keys():
    normals_example = dict.fromkeys(["image", "normals"])
    flow_example = dict.fromkeys(["image1", "image2", "flow"])
    assert tasks.get_example_task(normals_example, "a") is tasks.NORMALS
    assert tasks.get_example_task(normals_example | flow_example, "a") is tasks.FLOW
    with pytest.raises(InputError, match=r"a: has no image2 or flow; its keys are \['image1'\]"):
        tasks.get_example_task({"image1": None}, "a")
