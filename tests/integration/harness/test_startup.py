"""The start-up hook never breaks the import of an lm-eval that tad-eval does not support."""

import os
import sys
import zipfile

import pytest
from support import run_command

pytestmark = pytest.mark.slow

# The layout of lm-eval 0.4.8: a plain dict for a registry, and no tasks/_yaml_loader.py.
OLD_FORK = {
    "lm_eval/__init__.py": "import lm_eval.models, lm_eval.tasks",
    "lm_eval/api/__init__.py": "",
    "lm_eval/api/registry.py": "MODEL_REGISTRY = {}",
    "lm_eval/models/__init__.py": "from lm_eval.models import dummy",
    "lm_eval/models/dummy.py": "",
    "lm_eval/tasks/__init__.py": "class TaskManager:\n    def __init__(self): pass",
}
IMPORT_FORK = """
import lm_eval.models, lm_eval.tasks
assert not hasattr(lm_eval.tasks.TaskManager.__init__, "__wrapped__")
assert type(lm_eval.tasks.__loader__).__module__ != "tad_eval._startup"
"""


def write_package(directory, files):
    for name, source in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(source)
    return directory


def run_python(code, path):
    return run_command(sys.executable, "-c", code, env=os.environ | {"PYTHONPATH": str(path)})


def test_old_fork_is_imported_silently_and_unmodified(tmp_path):
    assert run_python(IMPORT_FORK, write_package(tmp_path, OLD_FORK)).stderr == ""


def test_old_fork_in_a_zip_file_is_imported_silently(tmp_path):
    with zipfile.ZipFile(tmp_path / "fork.zip", "w") as archive:
        for name, source in OLD_FORK.items():
            archive.writestr(name, source)
    assert run_python(IMPORT_FORK, tmp_path / "fork.zip").stderr == ""


def test_fork_whose_tasks_are_a_namespace_package_is_imported_silently(tmp_path):
    files = {"lm_eval/__init__.py": "", "lm_eval/tasks/task.yaml": ""}
    assert run_python("import lm_eval.tasks", write_package(tmp_path, files)).stderr == ""


def test_failure_to_register_is_only_a_warning(tmp_path):
    write_package(tmp_path, OLD_FORK | {"lm_eval/tasks/_yaml_loader.py": ""})
    assert "could not register with lm_eval.tasks" in run_python(IMPORT_FORK, tmp_path).stderr


def test_another_delegating_import_hook_does_not_recurse(tmp_path):
    other_hook = "import sys; sys.meta_path.insert(0, type(sys.meta_path[0])())\n"
    assert run_python(other_hook + "import lm_eval.tasks", write_package(tmp_path, OLD_FORK)).stderr == ""


def test_using_tad_eval_with_an_old_fork_names_the_cause(tmp_path):
    code = "from tad_eval.harness import patches\ntry: patches.validate_harness()\nexcept ValueError as e: print(e)"
    message = run_python(code, write_package(tmp_path, OLD_FORK)).stdout
    assert "needs lm-eval 0.4.13" in message and str(tmp_path) in message
