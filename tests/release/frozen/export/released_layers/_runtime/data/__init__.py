"""Batches from files (`reader`) or made up (`generated`). Importing this loads no pyarrow."""
