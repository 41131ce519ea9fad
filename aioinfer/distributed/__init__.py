"""What crosses between ranks as tensors."""
