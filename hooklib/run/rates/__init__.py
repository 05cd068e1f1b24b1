"""Learning rates: schedules, and the cuts on top of them."""
