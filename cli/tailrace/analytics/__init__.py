"""Reading the log after the fact: which requests, what they add up to, and how that is written out."""
