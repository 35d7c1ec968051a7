"""Registers tad-eval with the `lm_eval` command by an import hook, since lm-eval 0.4.13 has no plug-in discovery.

Python imports this module at every startup, through `tad_eval.start` from Python 3.15 on (PEP 829) and through
`tad_eval.pth` before that, so it must import nothing slow.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

_REGISTRATIONS = {
    "lm_eval.models": "register_models",
    "lm_eval.tasks": "register_tasks",
    "lm_eval.evaluator": "patch_simple_evaluate",
}


class _PostImportFinder:
    """A finder that delegates to the other finders, and registers with the module after it is executed."""

    def __init__(self) -> None:
        self._names_in_progress: set[str] = set()

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        # Another import hook may delegate to sys.meta_path in the same way.
        if name not in _REGISTRATIONS or name in self._names_in_progress:
            return None
        self._names_in_progress.add(name)
        try:
            finders = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
            spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._names_in_progress.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):  # a namespace package has no loader yet
            spec.loader = _RegisteringLoader(spec.loader)
        return spec


class _RegisteringLoader:
    """Wraps a loader instead of patching it, since one loader can serve many modules."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        try:
            from tad_eval.harness import patches

            if patches.is_supported_harness():
                getattr(patches, _REGISTRATIONS[name])(module)
        except Exception as error:  # the importing program may not use tad-eval at all
            import logging

            logging.getLogger(__name__).warning("tad-eval could not register with %s: %r", name, error)


def install_import_hook() -> None:
    if not any(isinstance(finder, _PostImportFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _PostImportFinder())


# A .pth file can only import, and so can a user whose site directory is not processed.
install_import_hook()
