"""Format versions 1 to 4, restated as the present one. No other code knows what they stored.

Reading converts in memory and changes nothing. A job stores the result with its next commit, and each table changes in
one step, so a kill leaves it in one format or the other.
"""
