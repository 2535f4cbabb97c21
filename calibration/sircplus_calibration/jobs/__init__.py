"""What users run. Each job reads top to bottom, as a list of steps."""
