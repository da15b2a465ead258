"""The storage tiers below the pools, which carry out the cache's orders to save and load prefixes."""
