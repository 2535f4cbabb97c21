"""The `sircplus` command. Heavy imports happen inside the commands, so `--help` is quick."""
