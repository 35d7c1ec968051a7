"""Measure and reduce hallucination in audio-language models."""

# Python imports this package at startup (see _startup.py), so the public names are imported lazily.
_MODULES = {
    "EarlierTurn": "methods.step",
    "LayerRange": "methods.step",
    "Method": "methods.base",
    "TADLM": "harness.model",
    "TADLogitsProcessor": "engine.logits_processor",
    "TadError": "errors",
    "YesNoMetric": "metrics.evaluate_metric",
    "ask": "commands.ask",
    "compare": "commands.compare",
    "load_results": "reports.frames",
    "paired_test": "reports.paired",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
