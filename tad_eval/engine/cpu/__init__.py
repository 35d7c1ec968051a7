"""Tuning that applies only to CPUs."""
