"""Re-executes op windows as torch.fx graphs on meta tensors.

Only `api`, `select_window` and `outcome` can be imported without torch.
"""
