"""Op windows as torch.fx graphs on meta tensors. Only `choice` and `outcome` work without torch."""
