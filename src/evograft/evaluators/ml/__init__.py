"""The ML evaluator: scores a pipeline that predicts one column of a table from the others."""
