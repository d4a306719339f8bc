"""Datasets in a store, read through a bounded cache on a local disk. See docs/stores.md.

Importing this needs only NumPy. The network's libraries load when a URL is first opened.
"""
