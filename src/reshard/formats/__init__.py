"""One package for each file format. A reader only describes: it returns an `Index`."""
