"""How the members' scores are weighed into one confidence."""
