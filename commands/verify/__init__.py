"""The float64 reference and the accuracy rule. Only tests, `attnc selftest` and `attnc bench` use them."""
