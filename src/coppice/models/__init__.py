"""Any transformers causal model, run on trees of tokens."""
