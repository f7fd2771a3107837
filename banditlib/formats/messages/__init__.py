"""Live impressions and rewards."""
