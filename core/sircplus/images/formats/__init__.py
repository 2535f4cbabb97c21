"""For each format: check a file's structure, open it, and say what loading it will cost."""
