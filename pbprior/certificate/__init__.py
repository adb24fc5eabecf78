"""The stored records, their versions, and `verify`. Nothing here imports torch."""
