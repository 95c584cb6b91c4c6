"""One module for each subcommand. Its `add` declares the options, and imports nothing heavy."""
