"""What several formats are built from: pickles, zip archives and their checksums."""
