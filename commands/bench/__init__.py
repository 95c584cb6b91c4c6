"""`attnc bench`: attnc's speed beside other libraries', measured in one run."""
