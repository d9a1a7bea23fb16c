"""One module or package per file format. A reader only describes: it returns an `Index`."""
