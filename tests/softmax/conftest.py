from tests.preferring_hopper import backend, kernels, pytest_runtest_call, unchecked_kernels  # noqa: F401
