"""A package, so that its modules share one stack and one browser, which stop after the last of them."""
