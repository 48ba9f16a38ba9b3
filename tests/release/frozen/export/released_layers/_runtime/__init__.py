"""What a generated package runs on.

This module, `errors`, `spec` and `plan` import no torch, so that the compiler can share them.
"""
