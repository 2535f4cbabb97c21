"""From any exported graph to the one that is served, and its faster variants."""
