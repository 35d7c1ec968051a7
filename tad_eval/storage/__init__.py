"""The stored formats: results, evidence and the response cache, with their migrations."""
