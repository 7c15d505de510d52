"""`classify_edges`: predicts a class or a number for each row of an edge table."""
