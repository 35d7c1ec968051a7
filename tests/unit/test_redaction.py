"""What remains of a URL or a data location after its possible credentials are removed."""

import pytest

from tad_eval.redaction import redact_location, redact_url


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("http://localhost:8000/v1", "http://localhost:8000/v1"),
        ("http://[::1]:8000/v1/", "http://[::1]:8000/v1"),
        ("https://example.org/v1beta/openai", "https://example.org/v1beta/openai"),
        ("https://user:key@example.org/v1", "https://example.org/v1"),
        ("https://user:k@y@example.org/v1", "https://example.org/v1"),
        ("https://example.org/key/v1", "https://example.org/REDACTED/v1"),
        ("https://example.org/v1;key", "https://example.org/REDACTED"),
        ("https://example.org/v1?k=key#key", "https://example.org/v1"),
        ("https://key:12/key@example.org/v1", "https://REDACTED"),
        ("https://key#key@example.org/v1", "https://REDACTED"),
        ("https://user:key/key@example.org/v1", "REDACTED"),
        ("user:key@example.org/v1", "REDACTED"),
        ("http://[key", "REDACTED"),
    ],
)
def test_redact_url(url, expected):
    assert redact_url(url) == redact_url(expected) == expected


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("data/test?.csv", "data/test?.csv"),
        ("hf://datasets/lab/sounds@main/test.csv", "hf://datasets/lab/sounds@main/test.csv"),
        ("https://example.org/key/test.csv?sig=a/key.csv", "https://example.org/REDACTED/test.csv"),
        ("https://example.org/share/key", "https://example.org/REDACTED/REDACTED"),
        ("s3://id:key@bucket/test.jsonl.gz", "s3://bucket/test.jsonl.gz"),
        ("zip://test.csv::https://user:key@example.org/all.zip", "REDACTED"),
    ],
)
def test_redact_location(location, expected):
    assert redact_location(location) == expected
