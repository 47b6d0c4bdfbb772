import numpy as np
import pytest

import flowunc
from flowunc import metrics
from flowunc.data.images import read_image
from flowunc.distributions import Laplace, Point
from flowunc.distributions.ensemble import Hypotheses
from flowunc.ensembles.merging import MergedPoint
from flowunc.report.colours import flow_colours
from flowunc.report.members import picture
from flowunc.report.panels import LEGEND_HEIGHT


def test_member_metrics_match_paper_formulas():
    member_flows, target = np.float32([[1, 0], [3, 2]]), np.float32([6, 6])
    assert metrics.oracle_error(member_flows, target) == 5
    assert metrics.member_variance(member_flows) == pytest.approx(1 + 1)
    assert metrics.oracle_entropy(target - np.float32([0.5, -2]), target) == pytest.approx(
        3.3864, 1e-4
    )
    assert metrics.oracle_entropy(target, target) == pytest.approx(2 * np.log(1e-4) + 2)
    with pytest.raises(flowunc.InputError, match=r"must have shapes \(\.\.\., M, 2\)"):
        metrics.oracle_error(member_flows, member_flows)


def test_evaluate_scores_members_at_labelled_pixels(random):
    member_flows, target = random.normal(size=(9, 11, 3, 2)), random.normal(size=(9, 11, 2))
    valid, image = random.random((9, 11)) < 0.5, np.zeros((9, 11, 3), np.uint8)
    models = {
        "hypotheses": lambda *_: Hypotheses.from_members(Laplace(member_flows, 0 * member_flows)),
        "merged": lambda *_: MergedPoint(target + 1, Point(member_flows)),
        "single": lambda *_: target + 1,
    }
    labels = np.where(valid[..., None], target, np.nan)
    report = flowunc.evaluate(models, {"image1": image, "image2": image, "flow": labels})
    expected = {
        "oracle_epe_per_image": np.linalg.norm(member_flows - target[:, :, None], axis=-1).min(-1),
        "member_variance_per_image": member_flows.var(-2).sum(-1),
    }
    for key, values in expected.items():
        for scores in report.scores[:2]:
            assert scores.estimates[key].value == pytest.approx(values[valid].mean(), 1e-5)
        assert key not in report.scores[2].estimates
    assert "Oracle EPE" in str(report)
    assert "Member variance" in report.to_html()


def test_picture_draws_each_member_and_matching_entropies(tmp_path):
    member_flows = np.broadcast_to(np.float32([[4, 0], [-4, 0]]), (20, 32, 2, 2))
    prediction, image = (
        Hypotheses.from_members(Point(member_flows)),
        np.zeros((20, 32, 3), np.uint8),
    )
    target = np.broadcast_to(prediction.merged.scale, (20, 32, 2)).copy()
    target[:10] = np.nan
    visualization = picture(image, prediction, target, path=tmp_path / "members.png")
    np.testing.assert_array_equal(read_image(tmp_path / "members.png"), visualization)
    tiles = visualization.reshape(3, 200 + LEGEND_HEIGHT, 3, 320, 3)[:, :, :, 160].swapaxes(1, 2)
    np.testing.assert_array_equal(tiles[2, :2, 150], flow_colours(member_flows[0], 4.0)[0])
    np.testing.assert_allclose(tiles[0, 2, 150], tiles[1, 2, 150], atol=2)
    assert (tiles[1, :, 50] == 150).all()

    assert len(picture(image, Point(member_flows[:, :, 0]))) == 200 + LEGEND_HEIGHT
    with pytest.raises(flowunc.InputError, match=r"truth must have shape \(20, 32, 2\)"):
        picture(image, prediction, target[:5])
