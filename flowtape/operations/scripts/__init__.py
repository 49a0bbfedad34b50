"""Workflow scripts before they run: checking, listing, saving and writing them."""
