"""Evaluation of a model against reference values: the statistics of the two source papers and an HTML report."""
