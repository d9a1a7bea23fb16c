"""Loading into live state: a plan of every write, checked before any is made."""
