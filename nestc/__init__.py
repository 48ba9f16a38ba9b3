"""The compiler: dependency graph, scheduler, prover and command line."""
