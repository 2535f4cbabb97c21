"""Running the network over many images."""
