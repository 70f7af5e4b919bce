import pytest
import torch

from converter.backend.lowering import registry


@pytest.fixture(autouse=True)
def _svd_has_no_rule(monkeypatch):
    """Earlier releases used `svdvals` as their example of an operator that does not convert."""
    for rules in (registry.RULES, registry.BUILT_IN):
        monkeypatch.delitem(rules, torch.ops.aten._linalg_svd.default)
