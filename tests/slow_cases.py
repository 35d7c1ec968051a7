import pytest


def mark_slow_after(fast_count, cases):
    """Return the parameter `cases`, with all but the first `fast_count` marked slow. A tuple has several arguments."""
    cases = list(cases)
    slow_cases = [case if isinstance(case, tuple) else (case,) for case in cases[fast_count:]]
    return [*cases[:fast_count], *(pytest.param(*case, marks=pytest.mark.slow) for case in slow_cases)]
