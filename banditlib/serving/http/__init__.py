"""`banditlib serve`: a model behind HTTP."""
