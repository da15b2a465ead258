"""Admits, batches and retires requests. It sees token ids, and neither text nor tensors."""
