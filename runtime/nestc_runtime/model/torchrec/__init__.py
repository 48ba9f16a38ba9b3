"""A user's TorchRec model, as a program's tables and a dense graph. TorchRec is never imported."""
