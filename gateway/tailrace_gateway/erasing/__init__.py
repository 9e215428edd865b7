"""`tailrace erase`: `streams` and `shelves` find what it names, and `marks` tells Kafka."""
