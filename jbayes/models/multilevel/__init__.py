"""The parts of `mixed`: its random terms, its equations and its two samplers."""
