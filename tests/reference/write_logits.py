"""Writes `logits.npz`: transformers' logits for a small model of each family.

    REFERENCE_PYTHON=a/python/with/torch python -m tests.reference.write_logits

The weights come from a seeded generator, so only a digest of each model is stored.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from tests.support.families import FAMILIES, sequences_for, write_family
from tests.support.reference import reference_logits

LOGITS = Path(__file__).with_name("logits.npz")


def digest(model, sequences):
    """Changes with anything that the logits were computed from."""
    keys = json.loads((model / "config.json").read_text())
    hashed = hashlib.sha256(json.dumps(keys, sort_keys=True).encode())
    for name, tensor in sorted(load_file(model / "model.safetensors").items()):
        hashed.update(name.encode() + tensor.tobytes())
    hashed.update(np.concatenate(sequences).tobytes())
    return hashed.hexdigest()


def main():
    if not (python := os.environ.get("REFERENCE_PYTHON")):
        sys.exit("Set REFERENCE_PYTHON to a Python that has torch and transformers.")
    stored = {}
    for package in ("transformers", "torch"):
        ask = f"from importlib.metadata import version; print(version({package!r}))"
        stored[f"{package} version"] = subprocess.check_output(
            [python, "-c", ask], text=True
        ).strip()
    with tempfile.TemporaryDirectory() as scratch:
        models = {name: write_family(Path(scratch, name), name) for name in FAMILIES}
        answers = reference_logits(
            {name: (model, sequences_for(name)) for name, model in models.items()}
        )
        for name, model in models.items():
            stored[name] = np.concatenate(answers[name])
            stored[f"{name} digest"] = digest(model, sequences_for(name))
    np.savez_compressed(LOGITS, **stored)


if __name__ == "__main__":
    main()
