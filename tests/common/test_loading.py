"""Code beside the run file loads however it is laid out and named."""

import sys

import pytest

from tunix_common.config import load_run_file
from tunix_common.user_code.loading import load_object


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes a package `lakes.frozen`, and returns the class that a run file beside it names."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    package = tmp_path / "lakes/frozen"
    package.mkdir(parents=True)

    def load(reference, module, inits):
        for folder in (package, package.parent) if inits else ():
            (folder / "__init__.py").touch()
        (package / "maps.py").write_text("SIZE = 4")
        (package / "env.py").write_text(f"from {module} import SIZE\nclass Lake: size = SIZE")
        (tmp_path / "run.yaml").write_text(
            "{model: m, run_dir: r, train: {steps: 1},"
            f" environments: [{{name: lake, class: '{reference}', tasks: t.csv}}]}}"
        )
        return load_object(load_run_file(tmp_path / "run.yaml").environments[0].cls)

    yield load
    for name in [name for name in sys.modules if name.partition(".")[0] == "lakes"]:
        del sys.modules[name]


@pytest.mark.parametrize("inits", [True, False])
@pytest.mark.parametrize("reference", ["lakes.frozen.env:Lake", "lakes/frozen/env.py:Lake"])
def test_a_package_beside_the_run_file_can_import_itself(project, reference, inits):
    assert project(reference, "lakes.frozen.maps", inits).size == 4


def test_a_file_in_a_package_is_loaded_once_and_may_import_relatively(project):
    lake = project("lakes/frozen/env.py:Lake", ".maps", inits=True)
    assert lake.size == 4
    assert lake is load_object("lakes.frozen.env:Lake")
