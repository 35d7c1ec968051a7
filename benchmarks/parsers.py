"""Times the three parsers on responses that repeat one fragment, as a model does up to its length limit.

The parse time should be linear in the length of the response.
"""

import time
from functools import partial

from tabulate import tabulate

from tad_eval.answers.captions.mentions import Vocabulary
from tad_eval.answers.multiple_choice.parser import parse_choice
from tad_eval.answers.yes_no.parser import YesNoAnswerType

FRAGMENTS = (
    "dog ",
    "not a cat, ",
    "It is B. ",
    "(",
    "* ",
    "\n",
    "a",
    "\\boxed{",
    '"',
    "yes. ",
    "answer: ",
    "a: ",
    "| ",
)
LENGTHS = (2_000, 20_000)


def main() -> None:
    parsers = {
        "yes/no": partial(YesNoAnswerType().parse_answer, question="Is there a dog?"),
        "choice": partial(parse_choice, choices=("cat", "dog", "crow")),
        "caption": Vocabulary().find_mentions,
    }
    rows = []
    for name, parse in parsers.items():
        for length in LENGTHS:
            durations = {}
            for fragment in FRAGMENTS:
                start = time.process_time()
                parse(f"It {fragment * (length // len(fragment))} dog")
                durations[fragment] = time.process_time() - start
            slowest_fragment = max(durations, key=durations.__getitem__)
            rows.append([name, length, repr(slowest_fragment), durations[slowest_fragment]])
    print(tabulate(rows, ["Parser", "Characters", "Slowest fragment", "Seconds"], floatfmt=".3f"))


if __name__ == "__main__":
    main()
