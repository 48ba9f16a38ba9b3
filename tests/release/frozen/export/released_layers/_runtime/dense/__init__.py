"""What a generated dense graph is built from."""
