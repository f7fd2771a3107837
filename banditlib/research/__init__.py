"""The paper's experiments, and synthetic click logs."""
