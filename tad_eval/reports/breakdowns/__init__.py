"""A run's errors by group of questions, in metrics that do not depend on the label distribution."""
