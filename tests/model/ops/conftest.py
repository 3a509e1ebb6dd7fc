import math

import pytest
import torch

from minigpt.model.ops import linear


@pytest.fixture(autouse=True, params=["kernel", "torch"])
def implementation(request, monkeypatch):
    """Run each test with the compiled CPU kernels, and without them, whatever the tensors' size."""
    monkeypatch.setattr(linear, "MIN_KERNEL_ELEMENTS", 0 if request.param == "kernel" else math.inf)
    torch.manual_seed(7)
