"""Pictures of a plan: its timeline, its dependencies, and its proof or its counterexample."""
