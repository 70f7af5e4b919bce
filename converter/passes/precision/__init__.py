"""`assign` notes the float dtype of each node as `meta["compute"]`, and `quantize` adds Q/DQ.

A node that is not in the precision asked for has the reason in `meta["kept"]`. Q/DQ that conversion
added has `meta["exact"]`: for a weight, its values before.
"""
