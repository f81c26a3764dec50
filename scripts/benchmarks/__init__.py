"""Static models against their peers: python -m scripts.benchmarks --help"""
