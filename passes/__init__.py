"""One rewrite a file, grouped by the level that it works on."""
