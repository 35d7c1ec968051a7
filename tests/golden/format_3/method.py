from tad_eval import Method


class Mine(Method):
    name = "mine"
    references = ("silence", "noise")
    weight: float = 1.0

    def scores(self, step):
        return self.weight * step.audio - step.references["silence"] - step.references["noise"]
