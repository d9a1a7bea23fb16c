"""The `reshard` command."""
