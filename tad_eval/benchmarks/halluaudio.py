"""The function that the task file of HalluAudio (Zhao et al., 2026) references."""

import re
from collections.abc import Mapping
from typing import Any


def read_presence_row(row: Mapping[str, Any]) -> dict[str, Any]:
    """Set `object` to the sound that `prompt` names in double quotes, if it names one."""
    match = re.search(r'"([^"]+)"', row["prompt"] or "")
    return {"object": match and match[1]}
