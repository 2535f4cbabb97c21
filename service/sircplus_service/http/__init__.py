"""Connections, bodies, keys and the forms of messages."""
