"""The recipe's [score] table: each entry runs a model over the stored texts, and makes a column.

scorer.py     what a scorer is
kinds.py      the table of scorers, each of which has a module here
"""
