"""The example notebook's cells run in a real kernel, on the CPU."""

import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

from tests.support.runs import read_lines
from tests.support.tiny import write_model

REPOSITORY = Path(__file__).parents[2]
SMALL = [
    "devices=shared",
    "rollout={group_size: 2, max_turns: 2, max_turn_tokens: 2, max_episode_tokens: 640}",
    "train.buckets=[640]",
    "environments.multiply.eval_tasks.limit=2",
]


def run_notebook(folder, **parameters):
    """Returns what its cells printed, and how many pictures they showed."""
    notebook = nbformat.read(REPOSITORY / "examples/one_chip.ipynb", as_version=4)
    (cell,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    cell.source += "".join(f"\n{name} = {value!r}" for name, value in parameters.items())
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": folder}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs)
    return printed, sum("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.lengthy
def test_it_trains_plots_and_exports(tmp_path):
    model = write_model(tmp_path / "model", all_bytes=True)
    printed, pictures = run_notebook(tmp_path, MODEL=str(model), STEPS=2, OVERRIDES=SMALL)
    assert "Devices: trainer and sampler share 1 CPU device" in printed
    assert "step 2/2" in printed
    assert pictures == 1
    assert (tmp_path / "runs/one-chip/model-2/model.safetensors").is_file()


@pytest.mark.slow
def test_in_a_bare_kernel_it_installs_the_package_and_smollm2_learns(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run([venv / "bin/pip", "install", "--quiet", "ipykernel"], check=True)
    subprocess.run([venv / "bin/python", "-m", "ipykernel", "install", "--sys-prefix"], check=True)
    monkeypatch.setenv("JUPYTER_PATH", str(venv / "share/jupyter"))
    # The pip that comes with Python 3.11 refuses a named requirement whose URL has no host.
    source = f"git+{REPOSITORY.as_uri()}".replace("file://", "file://localhost")
    printed, pictures = run_notebook(tmp_path, SOURCE=source, STEPS=5, OVERRIDES=["devices=shared"])
    print(printed)
    assert list(venv.glob("lib/*/site-packages/tunix_console"))
    before, after = read_lines(tmp_path / "runs/one-chip/runs/first/evals.jsonl")
    assert after["reward"] >= before["reward"] + 0.1
    assert pictures == 1
