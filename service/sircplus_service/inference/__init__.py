"""From image files to answers. Nothing here knows of HTTP."""
