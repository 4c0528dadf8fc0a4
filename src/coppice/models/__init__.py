"""Any transformers causal model, run on trees of tokens. The only package that knows transformers' internals."""
