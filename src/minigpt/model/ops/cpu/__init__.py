"""CPU kernels, and every use of a private torch operator (`torch.ops`, `torch._C`)."""
