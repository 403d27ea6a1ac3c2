"""`modelport serve`, and what it shares with the other commands."""
