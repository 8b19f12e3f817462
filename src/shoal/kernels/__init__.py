"""GPU kernels, each beside its PyTorch twin.

`X.py` launches kernels, from `cuda/` or its own in Triton. `X_twin.py` has the same functions in
PyTorch: the specification, the CPU back end and the test oracle. Models reach either set through
`twins.Twins` or `tuned.Tuned`.
"""
