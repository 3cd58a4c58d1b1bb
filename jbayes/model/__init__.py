"""Models, their supports, and the traced form in which samplers see them."""
