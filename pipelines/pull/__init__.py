"""`pipelines pull`: copies source tables, with a sample of their rows, from another environment."""
