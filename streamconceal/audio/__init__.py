"""Detection and concealment of lost and corrupt audio frames."""
