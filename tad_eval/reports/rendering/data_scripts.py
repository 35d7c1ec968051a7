"""Serializes questions and answers as JSONP scripts, since a page on file:// cannot fetch JSON on demand."""

import base64
import gzip
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson
import pandas as pd


def create_data_script(url: str, columns: Mapping[str, Any], **other_content: Any) -> str:
    """Return the script to store at `url`. It calls `receiveData` in templates/report/answers.js."""
    content = {"columns": {name: _encode_column(values) for name, values in columns.items()}, **other_content}
    compressed = gzip.compress(serialize_json(content), compresslevel=1, mtime=0)
    return f'receiveData({json.dumps(url)}, "{base64.b64encode(compressed).decode()}");\n'


def serialize_json(content: Any) -> bytes:
    """A named tuple becomes an array, and NaN becomes null."""
    return orjson.dumps(content, default=list, option=orjson.OPT_SERIALIZE_NUMPY)


def _encode_column(values: Any) -> Any:
    """Return numbers and lists as arrays, and dictionary-encode any other column."""
    series = pd.Series(values)
    if pd.api.types.is_float_dtype(series):
        return series.to_numpy().round(2)
    if pd.api.types.is_integer_dtype(series):
        return np.ascontiguousarray(series)
    if isinstance(series.iloc[0], list):
        return series.tolist()
    indices, dictionary = pd.factorize(series)
    return {"values": dictionary.tolist(), "indices": indices}
