"""Wrapper subclasses of `torch.Tensor`, without torch: a shard of one is its inner tensors."""
