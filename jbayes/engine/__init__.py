"""The only sampling loop: starts, warm-up, chunks, devices and stopping."""
