"""What is learnt from each window of warm-up."""
