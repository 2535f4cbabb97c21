"""The bundle: a folder that holds everything needed to serve, and never changes."""
