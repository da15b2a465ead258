"""Storage below the pools, which carries out the cache's orders to save and load."""
