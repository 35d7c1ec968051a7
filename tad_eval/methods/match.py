"""MATCH (Kuan and Lee, arXiv 2410.16130): the model describes the clip, and then answers in a second turn."""

from pydantic import Field

from tad_eval.methods.base import Method
from tad_eval.methods.step import EarlierTurn


class MATCH(Method):
    name = "match"
    description_tokens: int = Field(default=64, ge=1, le=4096)

    def create_earlier_turn(self, prompt: str) -> EarlierTurn:
        return EarlierTurn("Describe the audio.", max_tokens=self.description_tokens)
