import re
from pathlib import Path

import numpy as np
import torch
from torchvision.models.optical_flow import raft_small


def test_raft_page_examples_run(tmp_path, monkeypatch, frames):
    page = (Path(__file__).parents[1] / "docs/raft.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    torch.save(raft_small().state_dict(), "raft-small.pth")
    namespace = {"image1": frames[0][0, :40, :50], "image2": frames[1][0, :40, :50]}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), namespace)
    assert namespace["flow"].shape == (40, 50, 2)
    assert np.isfinite(namespace["flow"]).all()
