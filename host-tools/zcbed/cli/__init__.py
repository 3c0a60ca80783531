"""The `zcbed` command: one module for each subcommand."""
