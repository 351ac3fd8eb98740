"""Each family gives the logits that transformers once gave, which needs no torch."""

import numpy as np
import pytest

from tests.reference.write_logits import LOGITS, digest
from tests.support.families import FAMILIES, sequences_for, tree_logits, write_family
from tunix_common.models.config import _FAMILIES


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.lengthy] if "dense layers" in n else []) for n in FAMILIES],
)
def test_logits_in_a_tree_row(tmp_path, name):
    model, sequences = write_family(tmp_path, name), sequences_for(name)
    with np.load(LOGITS) as stored:
        assert stored.get(f"{name} digest") == digest(model, sequences), (
            "The stored logits are not for this model. See tests/reference/write_logits.py."
        )
        np.testing.assert_allclose(
            np.concatenate(tree_logits(model, sequences)),
            stored[name],
            rtol=0,
            atol=2e-4,
            err_msg=f"against transformers {stored['transformers version']}",
        )


def test_every_supported_family_has_a_case():
    assert {keys.get("model_type", "llama") for keys in FAMILIES.values()} == set(_FAMILIES)
