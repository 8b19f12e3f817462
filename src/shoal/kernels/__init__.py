"""Triton kernels, each beside its PyTorch twin.

`X.py` holds kernels and `X_twin.py` the same functions in PyTorch: the specification, the CPU back
end and the test oracle. Models reach either set through `twins.Twins` or `tuned.Tuned`.
"""
