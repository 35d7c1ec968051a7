"""Standard errors, confidence intervals and paired tests, all clustered by clip."""
