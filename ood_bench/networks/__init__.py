"""Networks. Each maps `[replica, example, ...]` inputs to features and logits."""
