"""Lookahead decoding, which gives concealment the data that follows a loss."""
