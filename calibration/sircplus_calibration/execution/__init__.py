"""Running a network over many images: here or on Ray, through the cache."""
