"""The seeded fault run: python -m benchmarks.faults --jobs 1000 --seed 1"""
