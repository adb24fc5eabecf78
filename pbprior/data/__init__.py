"""Reading data, and splitting it into S_k and the bound set.

    source -> a reader -> `Source` -> `SplitDataModule`

`readers.sources.load_source` picks the reader of a path, and `readers.in_memory.load` reads what
Python hands over. A reader that learns any preprocessing learns it from `Shuffle.leading_slice`
alone, which is no part of S.
"""
