"""What users call: `sample`, `Fit`, and the methods that build on them."""
