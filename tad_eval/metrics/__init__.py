"""Metrics with clip-clustered standard errors, paired tests and parameter tuning."""
