"""The paper's experiments: their files, data sets, trials, tables and figures."""
