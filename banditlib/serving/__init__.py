"""Using what a run has learnt: ranking in a service, and scoring in bulk."""
