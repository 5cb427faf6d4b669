"""A seeded differential test: small models on edge values, before and after, against ONNX Runtime.

differential_test.py runs a few rounds. For a longer run, or to repeat one case, from tests/python:

    python -m differential --seeds 0:200 --jobs 2
    python -m differential --modes gpu --seeds 0:20 --jobs 16
    python -m differential --modes cpu,fold --only 'Reduce*/float16' --seeds 7 --keep /tmp/cases
"""
