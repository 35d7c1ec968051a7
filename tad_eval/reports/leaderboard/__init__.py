"""Groups comparable runs into leaderboards, and ranks them."""
