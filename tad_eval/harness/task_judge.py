"""Applies a task's rubric with the judge that `--metadata` names."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tad_eval import fingerprints
from tad_eval.backends.judge import verdicts
from tad_eval.backends.judge.judge import Judge
from tad_eval.benchmarks.loaders.fields import Record
from tad_eval.benchmarks.questions import TaskOptions
from tad_eval.errors import TadError
from tad_eval.harness.rubrics import Rubric, ScoringRubric
from tad_eval.storage.reader import get_public_name
from tad_eval.storage.schema import JudgeMetadata

log = logging.getLogger(__name__)


class ParsedResponse(NamedTuple):
    doc: Record
    text: str
    evidence: Mapping[str, Any]


class TaskJudge:
    def __init__(self, task_name: str, rubric: Rubric, options: TaskOptions) -> None:
        if not options.judge_url:
            raise TadError(
                f"{task_name} needs a judge. Name an OpenAI-compatible server with "
                "--metadata judge_url=URL,judge_model=NAME. The questions and responses are then sent to it."
            )
        self._task_name = task_name
        self._rubric = rubric
        self._judge = Judge(options)
        self._judgments: dict[verdicts.JudgeRequest, verdicts.Judgment] = {}
        inputs = [self._judge.fingerprint, rubric.fingerprint, verdicts.SYSTEM_PROMPT, verdicts.PARSER_VERSION]
        model_name = get_public_name(self._judge.model, None)
        self.metadata = JudgeMetadata(model=model_name, fingerprint=fingerprints.hash_json(inputs))
        if options.judge_revision:
            self.metadata.revision = options.judge_revision
        if isinstance(rubric, ScoringRubric):
            self.metadata.rubric = rubric.source
            self.metadata.verdicts = rubric.verdicts

    def judge_responses(self, responses: Iterable[ParsedResponse]) -> None:
        """Get the judgments that `add_judgment` needs for `responses`, in one batch."""
        requests = [request for response in responses if (request := self._rubric.create_request(*response))]
        self._judgments = self._judge.get_judgments(requests) if requests else {}
        judgments = map(self._judgments.__getitem__, requests)
        if replies := [reply for reply, verdict in judgments if verdict is None]:
            log.warning(
                "%s: %s of the judge's %s replies have no single verdict, and count as judge_unreadable. The first "
                "ends with %r. If the token limit ended them, raise judge_max_tokens.",
                self._task_name,
                f"{len(replies):,}",
                f"{len(requests):,}",
                replies[0][-100:],
            )

    def add_judgment(self, response: ParsedResponse) -> dict[str, Any]:
        """Return the evidence of `response` with its judgment."""
        if not (request := self._rubric.create_request(*response)):
            return {**response.evidence, **self._rubric.get_default_evidence()}
        reply, verdict = self._judgments[request]
        fields = {"judge_reply": reply, "verdict": verdict, "judge_unreadable": float(verdict is None)}
        return {**response.evidence, **fields, **self._rubric.create_evidence(response.doc, verdict)}
