"""Teams in the database, their budgets and prices, and what they have used."""
