"""The operations that models are written against (base.py), and their back ends: reference, CPU and CUDA."""
