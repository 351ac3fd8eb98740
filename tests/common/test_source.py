"""Rules for the source that no linter checks."""

import ast
import subprocess
import sys
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = [
    path
    for folder in ("services", "tunix_common")
    for path in (ROOT / folder).rglob("*.py")
    if "_pb2" not in path.name
]
CLASSES = [
    node
    for path in SOURCES
    for node in ast.parse(path.read_text()).body
    if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
]


def test_every_public_class_has_a_docstring():
    assert [node.name for node in CLASSES if not ast.get_docstring(node)] == []


def test_no_two_public_classes_have_one_name():
    assert [name for name, count in Counter(c.name for c in CLASSES).items() if count > 1] == []


def test_the_broker_and_its_algorithm_load_no_jax():
    script = """
import sys, tunix_broker.service, tunix_rollout.service, tunix_environment.service
from tunix_common.algorithms.registry import ALGORITHMS, algorithm_of
from tunix_common.config.train import TrainConfig
for name in ALGORITHMS:
    teacher = "any/any" if name == "distill" else None
    algorithm = algorithm_of(TrainConfig(steps=1, algorithm=name, teacher=teacher))
    algorithm.check(), algorithm.advantages([0, 1]), algorithm.denominator([1])
print("jax" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
