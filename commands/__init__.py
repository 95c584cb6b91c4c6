"""The `attnc` command: its parsers, and the work of each subcommand."""
