"""The one description of live state: models, optimizers, and what differs by rank."""
