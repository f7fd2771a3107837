"""What a log says of its logging policy: checking the propensities that it claims, and estimating those it lacks."""
