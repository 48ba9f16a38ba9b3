"""All work on ids: from a batch's lookups to the rows that each rank sends and updates.

A rank turns its ids into keys (`keys`), and works out the vectors that it wants of each owner
(`vectors`). It tells the owners how many, and then which (`requests`). Both ends lay the vectors
out alike (`layouts`), and find what the table kernels must read and write (`owned`).

All of it runs on the device's index back end. The host handles only sizes, which it learns from
one copy that was started a step or more before.
"""
