"""Asks transformers for logits, in a Python that has torch. REFERENCE_PYTHON names that Python."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

# For `from_pretrained`. transformers' grouped kernel for experts has no float64.
IN_FLOAT64 = {"dtype": "float64", "attn_implementation": "eager", "experts_implementation": "eager"}


def reference_python():
    """Skips the test if there is none."""
    import pytest

    if not (python := os.environ.get("REFERENCE_PYTHON")):
        pytest.skip("REFERENCE_PYTHON is not set to a Python with torch: see `make test-reference`")
    return python


def run_reference(script, *arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [reference_python(), "-P", str(script), *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def reference_logits(cases):
    """Takes {name: (model folder, token lists)}, and returns {name: a logits array for each list}.

    torch is slow to import, so give all of a module's cases at once.
    """
    import numpy as np

    with tempfile.TemporaryDirectory() as scratch:
        request, answer = Path(scratch, "cases.json"), Path(scratch, "logits.npz")
        plain = {
            name: (str(folder), [[int(token) for token in tokens] for tokens in sequences])
            for name, (folder, sequences) in cases.items()
        }
        request.write_text(json.dumps(plain))
        run_reference(__file__, request, answer)
        with np.load(answer) as logits:
            return {
                name: [logits[f"{name} {index}"] for index in range(len(sequences))]
                for name, (_, sequences) in cases.items()
            }


def exact_logits(model, tokens):
    """Computes in float64 throughout, and rounds only the result. Load the model with `IN_FLOAT64`.

    transformers casts to float32 in its norms and its delta rule, whatever the model's dtype. A random
    Gated DeltaNet can magnify that rounding to more than the tests' tolerance.
    """
    import torch

    def widen(value):
        return torch.float64 if value is torch.float32 else value

    class Widened(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.float:
                function = torch.Tensor.double
            return function(*map(widen, args), **{k: widen(v) for k, v in (kwargs or {}).items()})

    with torch.no_grad(), Widened():
        logits = model(input_ids=torch.tensor([tokens])).logits[0]
    return logits.float().numpy()


def _answer(request, answer):
    import numpy as np
    from transformers import AutoModelForCausalLM, AutoTokenizer

    logits = {}
    for name, (folder, sequences) in json.loads(Path(request).read_text()).items():
        assert AutoTokenizer.from_pretrained(folder).chat_template
        model, report = AutoModelForCausalLM.from_pretrained(
            folder, output_loading_info=True, **IN_FLOAT64
        )
        assert not any(report.values()), (name, report)
        for index, tokens in enumerate(sequences):
            logits[f"{name} {index}"] = exact_logits(model, tokens)
    np.savez(answer, **logits)


if __name__ == "__main__":
    _answer(*sys.argv[1:])
