"""The service's side of the review folder: it stores images and labels, and watches the error."""
