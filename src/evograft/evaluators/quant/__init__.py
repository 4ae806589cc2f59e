"""The quant evaluator: a walk-forward backtest with trading costs and a sealed period."""
