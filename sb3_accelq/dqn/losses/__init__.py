"""Losses and their gradients, as pure functions of tensors or arrays."""
