"""From stored scores and a target to the decision rule."""
