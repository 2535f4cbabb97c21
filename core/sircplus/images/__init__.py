"""From an image file to the uint8 pixels that the graph takes."""
