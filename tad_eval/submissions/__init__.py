"""Writes, verifies and hosts leaderboard submissions."""
