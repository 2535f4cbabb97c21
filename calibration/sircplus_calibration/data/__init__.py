"""Images, labels and class lists, read as people keep them."""
