"""The two HTML reports. Each is one file that loads nothing and runs no script."""
