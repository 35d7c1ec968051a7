"""Jinja templates that render a question as a prompt."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tad_eval.answers.multiple_choice.letters import get_option_letters
from tad_eval.errors import TadError
from tad_eval.paths import TEMPLATES_DIRECTORY

BUILTIN_PROMPTS = {file.stem: file for file in (TEMPLATES_DIRECTORY / "prompts").glob("*.jinja")}


class PromptTemplate:
    """A built-in template or a Jinja file. Its variables are `question`, `choices` and `letters`."""

    def __init__(self, name_or_path: str) -> None:
        file = BUILTIN_PROMPTS.get(name_or_path, Path(name_or_path).expanduser())
        if not file.is_file():
            raise TadError(f"prompt={name_or_path} is neither a file nor one of: {', '.join(sorted(BUILTIN_PROMPTS))}.")
        self.render = cache(self._render)
        environment = ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined)
        try:
            self.source = file.read_text(encoding="utf-8-sig").strip()
            self._template = environment.from_string(self.source)
        except (jinja2.TemplateError, UnicodeError) as error:
            raise TadError(f"{file} is not a Jinja template in UTF-8: {error}") from error
        self.variables = jinja2.meta.find_undeclared_variables(environment.parse(self.source))
        self.uses_choices = "choices" in self.variables
        if self.render("Is it one?", ("a", "b")) == self.render("Is it another?", ("a", "b")):
            raise TadError(f"{file} does not render the question. Add {{{{ question }}}}.")

    def render_doc(self, doc: Mapping[str, Any]) -> str:
        return self.render(doc["question"], doc.get("choices", ()))

    def _render(self, question: str, choices: tuple[str, ...] = ()) -> str:
        try:
            return self._template.render(question=question, choices=choices, letters=get_option_letters(len(choices)))
        except jinja2.TemplateError as error:
            hint = "Its variables are `question`, and for multiple choice `choices` and `letters`."
            raise TadError(f"Rendering the prompt template failed: {error}. {hint}") from error
