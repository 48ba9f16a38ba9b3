"""The ranks of `nestc train`, `predict` and `export`. Only `folder` and `tasks` load no torch."""
