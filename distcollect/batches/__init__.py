"""The kinds of batch: who collects which part of one, and how it is put together."""
