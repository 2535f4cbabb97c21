"""From features to statistics, a recipe and a threshold."""
