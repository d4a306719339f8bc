"""Decisions that need the whole corpus, such as duplicates.

selector.py            what a selector is, and the corpus as it sees it
duplicates.py          the selectors of exact duplicates, and of FineWeb's clusters
near_copies.py         the selector of near duplicates, which verifies each
signatures.py          reads the stored MinHash bands and sketches
known_pairs.py         spares a rebuild the pairs that the last one compared
sharing.py             one search for the sources of a mix
copies.py              the column `copies`
validation_copies.py   the selector of training documents that are in a validation split
shuffle.py             how they bring equal hashes together in bounded memory
decisions.py           what selectors return, and the tables that store it
rewrite.py             runs the selectors, and copies shards without the documents that they drop
rules.py               the rules of [select], over one shard's columns
threshold.py           finds the exact border of `top` or `tokens` in bounded memory
by_columns.py          the [select] stage
survivors.py           what the later sources of a mix see of one that has a [select]
stages.py              how the stages after deduplication are chained
paragraphs.py          cuts repeated lines, which repeated_lines.py finds and cutting.py takes out
drop_log.py            a version's tables, and the questions that they answer
"""
