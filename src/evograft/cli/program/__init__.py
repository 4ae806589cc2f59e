"""`evograft program`, and `ml` and `quant`, which bring its evaluator."""
