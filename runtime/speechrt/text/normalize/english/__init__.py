"""English. rules.py has its table, and the other files have the readings and words that the table refers to."""
