"""Converts legacy weight names, and identifies the weights that audio-to-text generation does not use."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, apply_renamings

# Speech output, vision, and multi-token prediction heads.
_UNUSED_COMPONENT_PATTERN = re.compile(
    r"(?:^|\.)(talker|token2wav|code2wav|visual|vision_tower|vision_model|vision_embedder|vision_projector"
    r"|embed_vision|image_embed|mlp1|mtp)\."
)


def get_unused_component(name: str) -> str | None:
    """Return the component that the weight `name` belongs to, if no response about audio can depend on it."""
    match = _UNUSED_COMPONENT_PATTERN.search(name)
    return match[1] if match else None


def list_components(names: Iterable[str]) -> list[str]:
    return sorted({get_unused_component(name) or name.removeprefix("model.").partition(".")[0] for name in names})


def create_name_converter(model: Any) -> Callable[[str], str]:
    """Return a function that converts a name of transformers 4, or of a whole Omni model, to that in `model`."""
    renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    module_paths = {name for name, _ in model.named_modules()}

    def score_name(name: str) -> tuple[int, int]:
        """Prefer fewer segments of `name` beyond its longest module path, and then a longer module path."""
        segments = name.split(".")
        depth = next((n for n in range(len(segments), 0, -1) if ".".join(segments[:n]) in module_paths), 0)
        return depth - len(segments), depth

    def convert_name(name: str) -> str:
        # Some rules match only up to a dot.
        renamed = apply_renamings(f"{name}.", renamings).removesuffix(".")
        return max([name, renamed, f"{model.base_model_prefix}.{renamed}"], key=score_name)

    return convert_name
