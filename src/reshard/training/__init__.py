"""Live models and optimizers: describing their layouts, saving them and loading them."""
