"""TorchScript, torch.export programs and ExecuTorch."""
