"""The recipe's [score] table: each entry runs a model over the stored texts, and makes a column.

scorer.py       what a scorer is
kinds.py        the table of scorers, each of which has a module here
stage.py        gives every shard its column
remembered.py   finds the scores that the cache holds, by the hash of each text
task.py         runs the model in a worker
"""
