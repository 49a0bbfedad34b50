"""Makes the redacted copy of a run that `share` writes. It leaves out whatever it does not know."""
