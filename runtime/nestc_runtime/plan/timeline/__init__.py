"""When each operation of a plan ran, whether measured or simulated. Imports no torch."""
