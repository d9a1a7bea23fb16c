"""The verbs that need neither torch nor a process group."""
