"""The torch.library operators."""
