"""`tailrace erase`: `streams` and `listings` find its targets, and `marks` writes the deletions to Kafka."""
